package store

import (
	"database/sql/driver"
	"encoding/json"
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/policy"
)

// Paths is a list of file paths in one column.
type Paths []string

// Value implements [driver.Valuer].
func (p Paths) Value() (driver.Value, error) {
	encoded := []byte{}
	for _, path := range p {
		encoded = append(append(encoded, path...), 0)
	}
	return encoded, nil
}

// Scan implements [database/sql.Scanner].
func (p *Paths) Scan(column any) error {
	encoded, err := bytesOf(column)
	*p = nil
	if len(encoded) > 0 {
		*p = strings.Split(string(encoded[:len(encoded)-1]), "\x00")
	}
	return err
}

// Findings is a list of findings in one column, as JSON. An empty list is an empty text.
type Findings []policy.Finding

// Value implements [driver.Valuer].
func (f Findings) Value() (driver.Value, error) {
	if len(f) == 0 {
		return "", nil
	}
	encoded, err := json.Marshal(f)
	return string(encoded), err
}

// Scan implements [database/sql.Scanner].
func (f *Findings) Scan(column any) error {
	*f = nil
	encoded, ok := column.(string)
	if !ok {
		return fmt.Errorf("want text, not %T", column)
	}
	if encoded == "" {
		return nil
	}
	return json.Unmarshal([]byte(encoded), f)
}

// wire is a column that holds a protobuf message.
type wire struct{ message proto.Message }

func (w wire) Value() (driver.Value, error) {
	return proto.MarshalOptions{}.MarshalAppend([]byte{}, w.message)
}

func (w wire) Scan(column any) error {
	encoded, err := bytesOf(column)
	if err != nil {
		return err
	}
	return proto.Unmarshal(encoded, w.message)
}

// into makes a message, and returns the column that fills it.
func into[M any, P interface {
	*M
	proto.Message
}](field *P) wire {
	*field = new(M)
	return wire{*field}
}

func bytesOf(column any) ([]byte, error) {
	encoded, ok := column.([]byte)
	if !ok && column != nil {
		return nil, fmt.Errorf("want bytes, not %T", column)
	}
	return encoded, nil
}
