package present

import (
	"fmt"
	"time"
)

// Ago says how long before now a time in Unix milliseconds was.
func Ago(ms int64, now time.Time) string {
	if ms == 0 {
		return "never"
	}
	return Span(now.Sub(time.UnixMilli(ms))) + " ago"
}

// Span gives a length of time in its largest unit, rounded down.
func Span(length time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case length < time.Minute:
		return fmt.Sprintf("%ds", max(length, 0)/time.Second)
	case length < time.Hour:
		return fmt.Sprintf("%dm", length/time.Minute)
	case length < 2*day:
		return fmt.Sprintf("%dh", length/time.Hour)
	default:
		return fmt.Sprintf("%dd", length/day)
	}
}

// Timestamp gives Unix milliseconds as local time, and zero as nothing.
func Timestamp(ms int64) string {
	if ms == 0 {
		return ""
	}
	return time.UnixMilli(ms).Format(time.DateTime)
}
