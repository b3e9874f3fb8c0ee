package hardware

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A pickyPD refuses queue pairs as a provider does, and counts those that it makes.
type pickyPD struct {
	driver.PD
	maxInline         int
	classicOnly       bool
	refusal, closeErr error
	asked, open       int
}

type countedQP struct {
	driver.QP
	pd     *pickyPD
	config driver.QPConfig
}

func (p *pickyPD) CreateQP(config driver.QPConfig) (driver.QP, error) {
	p.asked++
	switch {
	case p.refusal != nil:
		return nil, p.refusal
	case config.Extended && p.classicOnly:
		return nil, syscall.EOPNOTSUPP
	case config.Caps.Inline > p.maxInline:
		return nil, syscall.EINVAL
	}
	p.open++
	return &countedQP{pd: p, config: config}, nil
}

func (q *countedQP) Caps() driver.QPCaps { return q.config.Caps }

func (q *countedQP) Extended() bool { return q.config.Extended }

func (q *countedQP) Close() error {
	q.pd.open--
	return q.pd.closeErr
}

func withInline(size int) driver.QPConfig {
	return driver.QPConfig{Caps: driver.QPCaps{Inline: size}, Extended: true}
}

func TestCreateQPFindsTheInlineLimitAndClosesItsTrials(t *testing.T) {
	for _, limit := range []int{0, 1, 96, 255, 256, 1000} {
		for _, classicOnly := range []bool{false, true} {
			pd := &pickyPD{maxInline: limit, classicOnly: classicOnly}
			qp, inline, err := CreateQP(pd, withInline(256))
			require.NoError(t, err)
			require.Equal(t, min(limit, 256), inline)
			require.Equal(t, inline, qp.Caps().Inline)
			require.Equal(t, !classicOnly, qp.Extended())
			require.Equal(t, 1, pd.open)
		}
	}
}

func TestCreateQPBlamesTheQueueIfNoInlineSizeFits(t *testing.T) {
	for _, asked := range []int{0, 64} {
		_, _, err := CreateQP(&pickyPD{maxInline: -1}, withInline(asked))
		require.ErrorIs(t, err, syscall.EINVAL)
		require.ErrorIs(t, err, ErrQueueTooLarge)
	}
}

func TestCreateQPDoesNotSearchAfterAnotherRefusal(t *testing.T) {
	pd := &pickyPD{refusal: syscall.ENOMEM}
	_, _, err := CreateQP(pd, withInline(256))
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.Equal(t, 1, pd.asked)
}

func TestCreateQPReportsATrialThatWouldNotClose(t *testing.T) {
	pd := &pickyPD{maxInline: 96, closeErr: errors.New("stuck")}
	qp, _, err := CreateQP(pd, withInline(256))
	require.ErrorIs(t, err, pd.closeErr)
	require.Nil(t, qp)
}

func TestAnInlineLimitIsSearchedForOnce(t *testing.T) {
	for _, most := range []int{0, 96} {
		var limit InlineLimit
		pd := &pickyPD{maxInline: most}
		_, err := limit.CreateQP(pd, withInline(256))
		require.NoError(t, err)
		for _, asked := range []int{256, 32, 256} {
			pd.asked = 0
			qp, err := limit.CreateQP(pd, withInline(asked))
			require.NoError(t, err)
			require.Equal(t, min(asked, most), qp.Caps().Inline)
			require.Equal(t, 1, pd.asked)
		}
	}
}
