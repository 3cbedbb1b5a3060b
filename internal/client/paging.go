package client

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// pageSize is how many items a page may hold. The gateway also limits its bytes.
const pageSize = 250

// pagingConn fetches each list in pages and joins them, so that no answer is large.
//
// A list is a call whose request has a page_size. Its caller gets all of it, or as many items as
// the request's limit says. The other fields of the answer are those of the first page.
// A request that sets page_size itself is sent as it is.
type pagingConn struct{ grpc.ClientConnInterface }

func (c pagingConn) Invoke(ctx context.Context, method string, request, response any, options ...grpc.CallOption) error {
	paged, isList := request.(interface{ GetPageSize() uint32 })
	if !isList || paged.GetPageSize() != 0 {
		return c.ClientConnInterface.Invoke(ctx, method, request, response, options...)
	}
	var limit uint32
	if limited, ok := request.(interface{ GetLimit() uint32 }); ok {
		limit = limited.GetLimit()
	}
	next := request.(proto.Message).ProtoReflect().New()
	proto.Merge(next.Interface(), request.(proto.Message))
	joined := response.(proto.Message).ProtoReflect()
	page, count := joined, uint32(0)
	for {
		size := uint32(pageSize)
		if limit > 0 {
			size = min(size, limit-count)
		}
		next.Set(fieldOf(next, "page_size"), protoreflect.ValueOfUint32(size))
		if err := c.ClientConnInterface.Invoke(ctx, method, next.Interface(), page.Interface(), options...); err != nil {
			return err
		}
		items := itemsOf(page)
		if page != joined {
			for i := range items.Len() {
				itemsOf(joined).Append(items.Get(i))
			}
		}
		count += uint32(items.Len())
		token := page.Get(fieldOf(page, "next_page_token"))
		if token.String() == "" || (limit > 0 && count >= limit) {
			joined.Clear(fieldOf(joined, "next_page_token"))
			return nil
		}
		next.Set(fieldOf(next, "page_token"), token)
		page = joined.New()
	}
}

func fieldOf(message protoreflect.Message, name protoreflect.Name) protoreflect.FieldDescriptor {
	return message.Descriptor().Fields().ByName(name)
}

// itemsOf returns the items of a page, which every list has as its field 1.
func itemsOf(page protoreflect.Message) protoreflect.List {
	return page.Mutable(page.Descriptor().Fields().ByNumber(1)).List()
}
