package track

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestAWatchReportsWhatWasMadeDuringItAndNotEnded(t *testing.T) {
	stopOuter := Watch()
	older := Begin("older")
	stopInner := Watch()
	first, ended, second := Begin("first"), Begin("ended"), Begin("second")
	ended.End()
	ended.End()

	assert.Equal(t, []*Item{first, second}, stopInner())
	first.End()
	assert.Equal(t, []*Item{older, second}, stopOuter())
	assert.Regexp(t, `^older, made at\n\t\S+\.TestAWatchReports\w+\n\t\t\S+track_test.go:\d+`, older.String())
	older.End()
	second.End()
}

func TestNothingIsRecordedWhileNobodyWatches(t *testing.T) {
	item := Begin("unseen")
	assert.Nil(t, item)
	assert.NotPanics(t, item.End)
}
