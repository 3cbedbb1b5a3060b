package secrets

import (
	"context"
	"errors"
	"sync"
	"time"
)

// Caller fetches values from the process that has started a run, which has read them outside the sandbox.
// So a new agent gets them again, although none was stored. It is safe for concurrent use.
type Caller struct {
	// Wanted gets the name of each value that is waited for. It must be made.
	Wanted chan string

	mu      sync.Mutex
	waiting map[string]chan<- given
}

type given struct {
	value Value
	err   error
}

// Read asks for a value, and waits for it. Only one call at a time may ask for each.
func (c *Caller) Read(ctx context.Context, name string) (Value, error) {
	const timeout = 75 * time.Second // a source may wait a minute for a person
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	answer := make(chan given, 1)
	c.mu.Lock()
	if c.waiting == nil {
		c.waiting = map[string]chan<- given{}
	}
	c.waiting[name] = answer
	c.mu.Unlock()
	for wanted := c.Wanted; ; wanted = nil {
		select {
		case wanted <- name:
		case got := <-answer:
			return got.value, got.err
		case <-ctx.Done():
			return Value{}, errors.New("the run's caller did not give it in time")
		}
	}
}

// Give answers the Read that waits for a value, if there is one.
func (c *Caller) Give(name string, value Value, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if answer := c.waiting[name]; answer != nil {
		answer <- given{value, err}
		delete(c.waiting, name)
	}
}
