package l7

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/url"
	"slices"
	"strings"
)

// A head is a request with its query parsed.
type head struct {
	Request
	query url.Values
}

func readHead(r Request) (*head, error) {
	_, rawQuery, _ := strings.Cut(r.Target, "?")
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return nil, errors.New("its URL has a semicolon or a bad escape, so servers disagree on its parameters")
	}
	if parsed, err := r.Parse(); err != nil || parsed.MethodOverrides+parsed.TargetOverrides != "" {
		return nil, errors.New("it overrides its method or its target")
	}
	return &head{r, query}, nil
}

// values returns those of a header. As in CGI, an underscore in its name is a hyphen.
func (h *head) values(name string) (values []string) {
	for other, value := range h.Header {
		if len(other) == len(name) && strings.EqualFold(strings.ReplaceAll(other, "_", "-"), name) {
			values = append(values, value)
		}
	}
	return values
}

// list returns all values of a header as one, in lower case.
func (h *head) list(name string) string { return strings.ToLower(strings.Join(h.values(name), ",")) }

// parameters returns those of some keys that the URL has. Each may be there once, spelt as it is given.
func (h *head) parameters(keys keySet) (map[string]string, error) {
	found := map[string]string{}
	for name, values := range h.query {
		key, isKnown := keys.lookUp(name)
		switch {
		case !isKnown:
		case key != name || len(values) > 1:
			return nil, fmt.Errorf("its URL has %s twice, or in another spelling", key)
		default:
			found[key] = values[0]
		}
	}
	return found, nil
}

// content returns the JSON text in a body, inflated if it is compressed.
func (h *head) content(body []byte, limit int) ([]byte, error) {
	if len(body) == 0 {
		return nil, nil
	}
	if err := h.checkContentType(); err != nil {
		return nil, err
	}
	coding := h.list("Content-Encoding")
	if coding == "" || coding == "identity" {
		return body, nil
	}
	return inflate(coding, body, limit)
}

// checkContentType refuses a body that a server could take for a form, or read in another character set.
func (h *head) checkContentType() error {
	values := h.values("Content-Type")
	if len(values) == 0 || slices.Equal(values, []string{"application/json"}) {
		return nil
	}
	mediaType, parameters, err := mime.ParseMediaType(values[0])
	isJSON := strings.HasSuffix(mediaType, "+json") || slices.Contains(jsonTypes, mediaType)
	if err != nil || len(values) > 1 || !isJSON || strings.Contains(values[0], ",") {
		return errors.New("its Content-Type is not that of JSON; send Content-Type: application/json")
	}
	if !slices.Contains([]string{"", "utf-8", "utf8", "us-ascii"}, strings.ToLower(parameters["charset"])) {
		return errors.New("its charset is not UTF-8")
	}
	return nil
}

var jsonTypes = []string{"application/json", "application/json-rpc", "application/jsonrequest", "text/plain"}

func inflate(coding string, body []byte, limit int) (_ []byte, err error) {
	source := bytes.NewReader(body)
	var inflater io.Reader
	switch coding {
	case "gzip":
		inflater, err = gzip.NewReader(source)
	case "deflate":
		inflater, err = zlib.NewReader(source)
	default:
		return nil, errors.New("its Content-Encoding is neither gzip nor deflate")
	}
	var inflated []byte
	if err == nil {
		inflated, err = io.ReadAll(io.LimitReader(inflater, int64(limit)+1))
	}
	switch {
	case len(inflated) > limit:
		return nil, ErrTooLarge
	case err != nil || source.Len() > 0:
		return nil, errors.New("it is not compressed as its Content-Encoding says")
	}
	return inflated, nil
}
