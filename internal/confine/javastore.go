package confine

import (
	"bytes"
	"crypto/sha1" //nolint:gosec // the format's checksum
	"encoding/binary"
)

// withJavaEntry adds a trusted certificate to a key store in Java's JKS format, in place. It returns nil for any other format.
// A library would decode every entry, at each start of a run.
func withJavaEntry(store, certificate []byte) []byte {
	const (
		header       = "\xfe\xed\xfe\xed\x00\x00\x00\x02" // the magic number, and version 2
		trustedEntry = 2
		// The checksum starts with the usual password, "changeit" in UTF-16, and a fixed text.
		checksumStart = "\x00c\x00h\x00a\x00n\x00g\x00e\x00i\x00tMighty Aphrodite"
	)
	if !bytes.HasPrefix(store, []byte(header)) || len(store) < len(header)+4+sha1.Size {
		return nil
	}
	order := binary.BigEndian
	count := store[len(header):]
	order.PutUint32(count, order.Uint32(count)+1)
	appendText := func(to []byte, text string) []byte { return append(order.AppendUint16(to, uint16(len(text))), text...) }
	store = order.AppendUint32(store[:len(store)-sha1.Size], trustedEntry)
	store = appendText(store, "openshell-sandbox")
	store = order.AppendUint64(store, 0) // when it was added
	store = appendText(store, "X.509")
	store = append(order.AppendUint32(store, uint32(len(certificate))), certificate...)
	checksum := sha1.New() //nolint:gosec // as above
	checksum.Write([]byte(checksumStart))
	checksum.Write(store)
	return checksum.Sum(store)
}
