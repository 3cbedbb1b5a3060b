package l7

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

var decoders = sync.Pool{New: func() any { return new(jsontext.Decoder) }}

// withDecoder lends a decoder. It takes half of a surrogate pair, which JavaScript leaves in text that it has cut short.
func withDecoder(text []byte, use func(*jsontext.Decoder) error) error {
	decoder := decoders.Get().(*jsontext.Decoder)
	defer decoders.Put(decoder)
	decoder.Reset(bytes.NewBuffer(text), jsontext.AllowInvalidUTF8(true))
	return use(decoder)
}

// readJSON checks that a text is one JSON value that every server reads alike, and returns it.
func readJSON(text []byte) (jsontext.Value, error) {
	if !utf8.Valid(text) {
		return nil, errors.New("it is not UTF-8")
	}
	text = bytes.Trim(bytes.TrimPrefix(text, []byte("\uFEFF")), " \t\r\n")
	err := withDecoder(text, func(decoder *jsontext.Decoder) error {
		for {
			_, err := decoder.ReadToken()
			switch {
			case errors.Is(err, jsontext.ErrDuplicateName):
				return errors.New("its JSON has a key twice in one object")
			case errors.Is(err, io.EOF):
				return errors.New("it is empty")
			case err != nil:
				return errors.New("it is not valid JSON")
			case decoder.StackDepth() > maxDepth:
				return fmt.Errorf("its JSON is more than %d levels deep", maxDepth)
			case decoder.StackDepth() > 0:
			case decoder.InputOffset() < int64(len(text)):
				return errors.New("it goes on after its JSON has ended")
			default:
				return nil
			}
		}
	})
	return text, err
}

// A keySet has the keys that bear on a verdict, each under its folded form.
type keySet map[string]string

func keys(names ...string) keySet {
	set := keySet{}
	for _, name := range names {
		set[fold(name)] = name
	}
	return set
}

// lookUp returns the key that some server takes a name for.
func (s keySet) lookUp(name string) (key string, isKnown bool) {
	key, isKnown = s[fold(name)]
	return key, isKnown
}

// fold drops what some parser ignores in a key: its case, all but letters and digits, and what follows a NUL.
func fold(name string) string {
	name, _, _ = strings.Cut(name, "\x00")
	return strings.Map(func(r rune) rune {
		if !unicode.IsLetter(r) && !unicode.IsDigit(r) {
			return -1
		}
		return unicode.ToLower(unicode.ToUpper(r))
	}, name)
}

// An object is the members of a JSON object that have one of some keys.
type object struct {
	members map[string]jsontext.Value
	// hasOthers means that it has other keys too.
	hasOthers bool
}

// readObject takes a part of what readJSON has returned. what names it in an error.
func readObject(value jsontext.Value, what string, wanted keySet) (object, error) {
	o := object{members: map[string]jsontext.Value{}}
	if value.Kind() != '{' {
		return o, fmt.Errorf("%s is not a JSON object", what)
	}
	err := eachMember(value, func(name string, member jsontext.Value) error {
		key, isKnown := wanted.lookUp(name)
		switch {
		case !isKnown:
			o.hasOthers = true
		case key != name:
			return fmt.Errorf("it has the key %s in another case or spelling, which only some servers ignore", key)
		default:
			o.members[key] = member
		}
		return nil
	})
	return o, err
}

// eachMember visits the members of an object, or the items of an array, whose names are empty. The values are parts of its own.
func eachMember(value jsontext.Value, visit func(name string, member jsontext.Value) error) error {
	return withDecoder(value, func(decoder *jsontext.Decoder) error {
		if _, err := decoder.ReadToken(); err != nil {
			return err
		}
		for decoder.PeekKind() != '}' && decoder.PeekKind() != ']' {
			var name string
			if value.Kind() == '{' {
				token, err := decoder.ReadToken()
				if err != nil {
					return err
				}
				name = token.String()
			}
			member, err := decoder.ReadValue()
			if err != nil {
				return err
			}
			end := int(decoder.InputOffset())
			if err := visit(name, value[end-len(member):end]); err != nil {
				return err
			}
		}
		return nil
	})
}

// has reports whether a member is there, and is not null.
func (o object) has(key string) bool { return o.members[key] != nil && o.members[key].Kind() != 'n' }

// text returns a member that is a string, or "" if it is absent or null.
func (o object) text(key string) (text string, err error) {
	if !o.has(key) {
		return "", nil
	}
	if o.members[key].Kind() != '"' {
		return "", fmt.Errorf("its %s is not a string", key)
	}
	err = withDecoder(o.members[key], func(decoder *jsontext.Decoder) error {
		token, err := decoder.ReadToken()
		text = token.String()
		return err
	})
	return text, err
}

// name is like text, for a member that rules are held against.
func (o object) name(key string) (string, error) {
	name, err := o.text(key)
	if err != nil {
		return "", err
	}
	return name, checkName(key, name)
}

func checkName(what, name string) error {
	switch {
	case len(name) > maxNameBytes:
		return fmt.Errorf("its %s is over the limit of %d bytes", what, maxNameBytes)
	case strings.ContainsFunc(name, func(r rune) bool { return unicode.IsControl(r) || r == utf8.RuneError }):
		return fmt.Errorf("its %s has a control character, or one that is not valid", what)
	}
	return nil
}

// eachInBatch reads a body that is one message or a list of them.
func (m *Message) eachInBatch(body []byte, read func(jsontext.Value) error) error {
	value, err := readJSON(body)
	if err != nil {
		return err
	}
	if value.Kind() != '[' {
		return read(value)
	}
	err = eachMember(value, func(_ string, item jsontext.Value) error {
		if m.batchSize == maxBatch {
			return fmt.Errorf("it is a batch of more than %d messages", maxBatch)
		}
		m.batchSize++
		return read(item)
	})
	if err == nil && m.batchSize == 0 {
		return errors.New("it is an empty batch")
	}
	return err
}
