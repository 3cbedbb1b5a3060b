package secrets

import (
	"bytes"
	"context"
	"encoding/base64"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/credential"
)

const value = "made/up+key=0123456789ABCDEFGHIJ"

var placeholder = credential.Placeholder("KEY", value)

func storeOf(read func() Value) *Store {
	return NewStore([]Binding{{
		ID: "KEY", Name: "KEY", Hosts: []credential.Host{{Name: "a.test", Port: 443}}, Headers: []string{"Authorization", "X-Key"},
		Read: func(context.Context) (Value, error) { return read(), nil },
	}})
}

func prepare(s *Store, lines ...string) (*Exchange, error) {
	to := access.Destination{Host: "a.test", Port: 443, Secrets: s.NamesAt("a.test", 443)}
	return s.Prepare(context.Background(), Request{To: to, IsVerified: true, Method: "GET", Target: "/", Header: lines})
}

func basic(login string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(login)) }

func TestASecretGoesOnlyWhereACredentialBelongs(t *testing.T) {
	s := storeOf(func() Value { return Value{Text: value} })
	for sent, want := range map[string]string{
		"authorization: Bearer P":                    "authorization: Bearer S",
		"X-KEY: P":                                   "X-KEY: S",
		`Authorization: Token token="P"`:             `Authorization: Token token="S"`,
		"Authorization: P x":                         "Authorization: P x",
		"User-Agent: P":                              "User-Agent: P",
		"Cookie: a=P":                                "Cookie: a=P",
		"Authorization: Bearer other":                "Authorization: Bearer other",
		"Authorization: " + basic("me:"+placeholder): "Authorization: " + basic("me:"+value),
		"Authorization: " + basic(placeholder+":"):   "Authorization: " + basic(value+":"),
	} {
		fill := func(text string) string {
			if strings.Contains(text, "Basic") {
				return text
			}
			return strings.NewReplacer("P", placeholder, "S", value).Replace(text)
		}
		if x, err := prepare(s, fill(sent)); err != nil || x.Header[0] != fill(want) {
			t.Errorf("%s: got %v, %v", sent, x.Header, err)
		}
	}
	if _, err := prepare(storeOf(func() Value { return Value{Text: "a\r\nX-Other: b"} }), "X-Key: "+placeholder); err == nil {
		t.Error("a value with a line break was sent")
	}
}

func TestAValueIsReadAgainOnceRefusedAndStaysScrubbed(t *testing.T) {
	reads := 0
	s := storeOf(func() Value {
		reads++
		return Value{Text: strings.Repeat(string(rune('a'+reads)), 30), Expires: time.Now().Add(time.Hour)}
	})
	var x *Exchange
	for range 20 {
		x, _ = prepare(s, "X-Key: "+placeholder)
		_ = x.Filter(&Answer{Status: http.StatusUnauthorized})
	}
	if reads != 6 || strings.Contains(x.ScrubText(strings.Repeat("b", 30)), "bb") {
		t.Errorf("%d reads, or the first value is no longer taken out", reads)
	}
}

// pieces is a reader that gives one piece at a time.
type pieces [][]byte

func (p *pieces) Read(to []byte) (int, error) {
	if len(*p) == 0 {
		return 0, io.EOF
	}
	n := copy(to, (*p)[0])
	if (*p)[0] = (*p)[0][n:]; len((*p)[0]) == 0 {
		*p = (*p)[1:]
	}
	return n, nil
}

func TestAStreamIsScrubbedWhereverItIsCut(t *testing.T) {
	x, _ := prepare(storeOf(func() Value { return Value{Text: value} }), "Authorization: "+basic("me:"+placeholder))
	swaps := [][2]string{
		{value, placeholder}, {basic("me:" + value), basic("me:" + placeholder)}, {"made/up", "made/up"}, {"m", "m"}, {" ", " "},
		{strings.ReplaceAll(value, "/", `\/`), placeholder + "0"},
	}
	rapid.Check(t, func(t *rapid.T) {
		var sent, want []byte
		for _, swap := range rapid.SliceOf(rapid.SampledFrom(swaps)).Draw(t, "parts") {
			sent, want = append(sent, swap[0]...), append(want, swap[1]...)
		}
		var stream pieces
		for len(sent) > 0 {
			n := rapid.IntRange(1, len(sent)).Draw(t, "size")
			stream, sent = append(stream, sent[:n]), sent[n:]
		}
		if got, err := io.ReadAll(x.NewScrubber().Reader(&stream)); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("got %q, %v\nwant %q", got, err, want)
		}
	})
	for _, user := range []string{"", "a", "ab"} {
		other := basic(user + ":" + value)[len("Basic "):]
		if decoded, _ := base64.StdEncoding.DecodeString(x.ScrubText(other)); bytes.Contains(decoded, []byte(value[1:4])) || bytes.Contains(decoded, []byte("HI")) {
			t.Errorf("with the user %q, the answer has %q", user, decoded)
		}
	}
}

func TestAWholeMessageIsNotHeldBack(t *testing.T) {
	x, _ := prepare(storeOf(func() Value { return Value{Text: value} }))
	for contentType, message := range map[string]string{"text/event-stream": "data: made/\n\n", "application/grpc": "\x00\x00\x00\x00\x04made"} {
		answer := &Answer{Status: http.StatusOK, Header: http1.Header{"Content-Type: " + contentType}, Length: -1, Body: &pieces{[]byte(message), []byte("more")}}
		got := make([]byte, 100)
		if err := x.Filter(answer); err != nil {
			t.Fatal(err)
		}
		if n, _ := answer.Body.Read(got); string(got[:n]) != message {
			t.Errorf("%s: got %q", contentType, got[:n])
		}
	}
}
