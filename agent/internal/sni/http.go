package sni

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/openshell/openshell/agent/internal/http1"
)

// readHead reads a request up to its body, and checks the hosts that it names.
func readHead(from *bufio.Reader, name string) (*http1.Request, error) {
	request, err := http1.ReadRequest(from, MaxHeldBytes)
	if err != nil || request.HadTwoLengths { // its bytes go on unchanged, and servers disagree on its end
		return nil, &Violation{Protocol: HTTP1}
	}
	_, authority, path := http1.SplitTarget(request.Target)
	if request.Method == http.MethodConnect {
		authority = request.Target
	} else if !strings.HasPrefix(path, "/") && strings.Contains(path, ":") { // a server may take it for a URL
		return nil, &Violation{Protocol: HTTP1}
	}
	if err := checkAuthority(HTTP1, authority, name); err != nil {
		return nil, err
	}
	return request, checkAuthority(HTTP1, request.Header.Get("Host"), name)
}

func passRequest(t *replayBuffer, name string) error {
	t.rewind()
	request, err := readHead(t.Reader, name)
	if err != nil {
		return err
	}
	t.mode, t.checkStart = streaming, nil
	// A body that is cut short is the server's to judge.
	if err := request.Forward(io.Discard, t.Reader); err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
		return &Violation{Protocol: HTTP1}
	}
	return nil
}

// checkRequestStart judges the whole lines at the start of a request, as if the header ended after them.
func checkRequestStart(start []byte, name string) error {
	lines := start[:bytes.LastIndexByte(start, '\n')+1]
	_, err := readHead(bufio.NewReader(io.MultiReader(bytes.NewReader(lines), strings.NewReader("\r\n"))), name)
	return err
}

func passFrames(t *replayBuffer, name string) error {
	const frameHeaderBytes, firstTableBytes, maxTableBytes = 9, 4096, 64 << 10
	unreadable := &Violation{Protocol: HTTP2}
	t.mode = holding
	if _, err := t.Discard(len("\r\nSM\r\n\r\n")); err != nil {
		return unreadable
	}
	framer := http2.NewFramer(nil, t)
	framer.ReadMetaHeaders, framer.MaxHeaderListSize = hpack.NewDecoder(firstTableBytes, nil), MaxHeldBytes
	framer.ReadMetaHeaders.SetAllowedMaxDynamicTableSize(maxTableBytes)
	framer.SetMaxReadFrameSize(MaxHeldBytes)
	for {
		t.mode = streaming
		head, err := t.Peek(frameHeaderBytes)
		if err != nil {
			return t.flush()
		}
		if http2.FrameType(head[3]) != http2.FrameHeaders {
			_, _ = t.Discard(frameHeaderBytes + int(head[0])<<16 + int(head[1])<<8 + int(head[2])) // the next Peek fails too
			continue
		}
		t.cut()
		t.mode = holding
		frame, _ := framer.ReadFrame()
		headers, ok := frame.(*http2.MetaHeadersFrame)
		if !ok || headers == nil || headers.Truncated {
			return unreadable
		}
		for _, field := range headers.Fields {
			if field.Name == ":authority" || field.Name == "host" {
				if err := checkAuthority(HTTP2, field.Value, name); err != nil {
					return err
				}
			}
		}
	}
}
