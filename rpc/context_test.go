package rpc

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAHandlersContextKeepsItsFirstCauseWhateverIsAskedFirst(t *testing.T) {
	for _, doneFirst := range []bool{false, true} {
		for _, cause := range []error{context.Canceled, context.DeadlineExceeded} {
			synctest.Test(t, func(t *testing.T) {
				c := &callContext{values: context.Background(), deadline: time.Now().Add(time.Second)}
				if doneFirst {
					c.Done()
				}
				assert.NoError(t, c.Err())
				if cause == context.Canceled { //nolint:errorlint // it is a label here
					c.end()
				}
				time.Sleep(2 * time.Second)
				assert.Equal(t, cause, c.Err())
				c.end()
				child, cancel := context.WithCancel(c)
				defer cancel()
				<-c.Done()
				<-child.Done()
				assert.Equal(t, []error{cause, cause, cause}, []error{c.Err(), child.Err(), context.Cause(c)})
			})
		}
	}
}
