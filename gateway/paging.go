package gateway

import (
	"encoding/base64"
	"encoding/json"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
)

const (
	maxPageItems = 1000
	// maxPageBytes is a quarter of what a gRPC client takes by default.
	maxPageBytes = 1 << 20
)

type pageRequest interface {
	GetPageSize() uint32
	GetPageToken() string
}

// A pageToken says where the next page starts. It holds a position and not a count, so records
// that come or go between two pages move no others.
type pageToken struct {
	List  string
	After store.Position
}

func (t pageToken) encode() string {
	encoded, _ := json.Marshal(t) // strings and numbers cannot fail
	return base64.RawURLEncoding.EncodeToString(encoded)
}

func decodePageToken(text, list string) (token pageToken, err error) {
	encoded, err := base64.RawURLEncoding.DecodeString(text)
	if err == nil {
		err = json.Unmarshal(encoded, &token)
	}
	if err != nil || token.List != list || strings.ContainsRune(token.After.Name, 0) {
		return pageToken{}, status.Error(codes.InvalidArgument, "the page token is not from this list; start again without one")
	}
	return token, nil
}

// A list is records that a call returns, whole or in pages.
type list[Record interface{ Position() store.Position }, Message proto.Message] struct {
	// name tells this list's tokens from those of other calls, sandboxes and filters.
	name string
	// unpaged is what a request without a page size gets. Its offset also applies to the first page.
	unpaged store.Page
	read    func(store.Page) ([]Record, error)
	convert func(Record) Message
}

// page returns what a request asks for, and the token of the next page if there is one.
func (l list[Record, Message]) page(request pageRequest) (messages []Message, next string, err error) {
	size := min(request.GetPageSize(), maxPageItems)
	if size == 0 && request.GetPageToken() != "" {
		return nil, "", status.Error(codes.InvalidArgument, "a page token needs a page size")
	}
	if size == 0 {
		records, err := l.read(l.unpaged)
		return each(records, l.convert), "", err
	}
	wanted := store.Page{Limit: size + 1, Offset: l.unpaged.Offset} // one more shows whether a page follows
	if request.GetPageToken() != "" {
		token, err := decodePageToken(request.GetPageToken(), l.name)
		if err != nil {
			return nil, "", err
		}
		wanted.After, wanted.Offset = token.After, 0
	}
	records, err := l.read(wanted)
	if err != nil {
		return nil, "", err
	}
	bytes := 0
	for i, record := range records {
		message := l.convert(record)
		bytes += proto.Size(message)
		if i == int(size) || (i > 0 && bytes > maxPageBytes) {
			return messages, pageToken{l.name, records[i-1].Position()}.encode(), nil
		}
		messages = append(messages, message)
	}
	return messages, "", nil
}
