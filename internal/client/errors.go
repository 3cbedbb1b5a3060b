package client

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// DatabaseUnavailable returns the status of a gateway that answers, but cannot use its database just now.
func DatabaseUnavailable(cause string) error {
	plain := status.New(codes.Unavailable, cause)
	detailed, err := plain.WithDetails(&controlv1.DatabaseUnavailable{})
	if err != nil {
		return plain.Err()
	}
	return detailed.Err()
}

// IsDatabaseUnavailable reports whether a call failed with [DatabaseUnavailable].
func IsDatabaseUnavailable(err error) bool {
	for _, detail := range status.Convert(err).Details() {
		if _, ok := detail.(*controlv1.DatabaseUnavailable); ok {
			return true
		}
	}
	return false
}

// CauseOf says in plain words why a call was UNAVAILABLE. gRPC gives its own reasons only as text.
func CauseOf(s *status.Status) string {
	const silent = "it does not answer; it may be suspended or overloaded"
	message := s.Message()
	has := func(part string) bool { return strings.Contains(message, part) }
	switch {
	case has("keepalive ping failed"), has("handshake failed: context deadline exceeded"):
		return silent
	case has("server preface") && has("use of closed network connection"): // gRPC has given up, and closed it
		return silent
	case has("error reading from server: EOF"), has("connection reset by peer"):
		return "it has closed the connection"
	}
	message = strings.TrimPrefix(message, "connection error: desc = ")
	message = strings.ReplaceAll(message, "Error while dialing: ", "")
	if quoted, ok := strings.CutPrefix(message, `"transport: `); ok {
		return strings.TrimSuffix(quoted, `"`)
	}
	return message
}
