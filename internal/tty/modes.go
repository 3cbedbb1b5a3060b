package tty

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// DEC private modes.
const (
	cursorKeysMode, reverseVideoMode, autowrapMode, cursorMode = 1, 5, 7, 25
	marginsMode, pasteMode, synchronizedMode                   = 69, 2004, 2026
)

// isRestored reports whether a private mode changes how text looks, or what the terminal sends.
func isRestored(mode int) bool {
	const x10Mouse, firstMouse, lastMouse, themeReports, sizeReports = 9, 1000, 1007, 2031, 2048
	const urxvtMouse, pixelMouse, graphemes = 1015, 1016, 2027
	return (firstMouse <= mode && mode <= lastMouse) || slices.Contains([]int{
		cursorKeysMode, reverseVideoMode, autowrapMode, cursorMode, marginsMode, pasteMode, synchronizedMode,
		x10Mouse, urxvtMouse, pixelMouse, graphemes, themeReports, sizeReports,
	}, mode)
}

func isOnAtFirst(mode int) bool { return mode == autowrapMode || mode == cursorMode }

func setMode(mode int, on bool) string {
	if on {
		return fmt.Sprintf("\x1b[?%dh", mode)
	}
	return fmt.Sprintf("\x1b[?%dl", mode)
}

const (
	// endSequence ends whatever sequence or string the terminal is in the middle of.
	endSequence = "\x18\x1b\\"
	// plainText makes text show as it is, whatever came before and by whichever way: no VT52 mode or printer,
	// no attributes, ASCII, no insertion, a cursor, wrapping, no frozen screen, and no margins.
	plainText = endSequence + "\x1b<\x1b[4i\x1b[0m\x1b(B\x0f\x1b[4l\x1b[?25h\x1b[?7h\x1b[?2026l\x1b7\x1b[?69l\x1b[r\x1b8"
	// ownColours gives the palette, the text and the background the colours of the terminal's settings.
	ownColours = "\x1b]104\x1b\\\x1b]110\x1b\\\x1b]111\x1b\\"

	enterAlternate, leaveAlternate = "\x1b[?1049h", "\x1b[?1049l"
)

// modes follows what a command's output does to the terminal, so that this can be undone for a prompt and then done again.
type modes struct {
	scanner scanner
	private map[int]bool
	// keyboard has the flags of the kitty protocol, as a stack for the main screen and one for the alternate.
	keyboard    map[bool][]int
	isAlternate bool
	// These are the latest sequences of their kind, or empty for the terminal's own setting.
	otherKeys, keypad, region, charset string
	// attributes are the SGR sequences since the last reset.
	attributes   []string
	isRecoloured bool
	// hasEnquired says that the output has had ENQ, which asks for the terminal's answerback.
	hasEnquired bool
}

func newModes() *modes {
	return &modes{private: map[int]bool{}, keyboard: map[bool][]int{false: {0}, true: {0}}}
}

func (m *modes) follow(output []byte) {
	const enquiry = 0x05
	m.hasEnquired = m.hasEnquired || bytes.IndexByte(output, enquiry) >= 0
	m.scanner.feed(output, func(t token) {
		if t.kind == character {
			return
		}
		if command, found := afterIntroducer(t.bytes, ']'); found {
			m.isRecoloured = m.isRecoloured || mayRecolour(command)
		} else if body, found := controlSequence(t.bytes); found && t.kind == sequence && body != "" {
			m.followControl(body)
		} else if t.kind == sequence {
			m.followEscape(string(t.bytes))
		}
	})
}

// mayRecolour is false of the OSC commands for titles, links, the clipboard and notifications, and of a query.
func mayRecolour(command string) bool {
	number, rest, _ := strings.Cut(command, ";")
	isQuery := strings.TrimRight(rest, "\a\x1b\\") == "?"
	return !isQuery && !slices.Contains([]string{"0", "1", "2", "7", "8", "9", "52", "99", "133", "633", "777"}, number)
}

func (m *modes) followEscape(whole string) {
	switch {
	case whole == "\x1b=":
		m.keypad = whole
	case whole == "\x1b>":
		m.keypad = ""
	case strings.HasPrefix(whole, "\x1b("):
		m.charset = whole
	case whole == "\x1bc":
		before := *m
		*m = *newModes()
		m.scanner, m.isRecoloured, m.hasEnquired = before.scanner, before.isRecoloured, before.hasEnquired
	}
}

func (m *modes) followControl(body string) {
	const maxAttributes = 32
	whole, final := "\x1b["+body, body[len(body)-1]
	parameters := strings.TrimLeft(body[:len(body)-1], "<=>?")
	prefix := body[:len(body)-1-len(parameters)]
	var numbers []int
	for parameter := range strings.SplitSeq(parameters, ";") {
		number, _ := strconv.Atoi(parameter) // one that is left out is zero
		numbers = append(numbers, number)
	}
	switch kind := prefix + string(final); kind {
	case "?h", "?l":
		for _, mode := range numbers {
			m.setPrivate(mode, kind == "?h")
		}
	case ">u", "<u", "=u":
		m.followKeyboard(prefix, append(numbers, 0))
	case ">m":
		if numbers[0] == 4 {
			m.otherKeys = whole
		}
	case "r":
		if !strings.Contains(parameters, "$") {
			m.region = whole
		}
	case "m":
		if parameters == "" || parameters == "0" {
			m.attributes = nil
		} else {
			m.attributes = append(m.attributes[max(0, len(m.attributes)-maxAttributes):], whole)
		}
	}
}

func (m *modes) setPrivate(mode int, on bool) {
	switch {
	case mode == 47 || mode == 1047 || mode == 1049:
		m.isAlternate = on
	case !isRestored(mode):
	case on == isOnAtFirst(mode):
		delete(m.private, mode)
	default:
		m.private[mode] = on
	}
}

// followKeyboard takes two numbers at least.
func (m *modes) followKeyboard(operation string, numbers []int) {
	const maxDepth, add, remove = 16, 2, 3
	stack := m.keyboard[m.isAlternate]
	top := &stack[len(stack)-1]
	switch {
	case operation == ">":
		stack = append(stack[:min(len(stack), maxDepth)], numbers[0])
	case operation == "<" && max(numbers[0], 1) >= len(stack):
		stack = []int{0}
	case operation == "<":
		stack = stack[:len(stack)-max(numbers[0], 1)]
	case numbers[1] == add:
		*top |= numbers[0]
	case numbers[1] == remove:
		*top &^= numbers[0]
	default:
		*top = numbers[0]
	}
	m.keyboard[m.isAlternate] = stack
}

// undo returns what brings the terminal to its main screen, with plain text and plain keys.
func (m *modes) undo() string {
	out := plainText
	if m.isRecoloured {
		out += ownColours
	}
	for _, mode := range slices.Sorted(maps.Keys(m.private)) {
		out += setMode(mode, isOnAtFirst(mode))
	}
	if m.otherKeys != "" {
		out += "\x1b[>4m"
	}
	if m.keypad != "" {
		out += "\x1b>"
	}
	if m.isAlternate { // leaving it brings back the attributes from before it
		out += undoKeyboard(m.keyboard[true]) + leaveAlternate + plainText
	}
	return out + undoKeyboard(m.keyboard[false])
}

// redo is the reverse of undo, but for the colours and what the alternate screen held.
func (m *modes) redo() string {
	out := redoKeyboard(m.keyboard[false])
	if m.isAlternate {
		out += enterAlternate + redoKeyboard(m.keyboard[true])
	}
	for _, mode := range slices.Sorted(maps.Keys(m.private)) {
		out += setMode(mode, m.private[mode])
	}
	if m.region != "" {
		out += "\x1b7" + m.region + "\x1b8"
	}
	return out + m.otherKeys + m.keypad + m.charset + strings.Join(m.attributes, "") + m.unfinished()
}

// unfinished returns the start of the sequence that the output has stopped in.
func (m *modes) unfinished() string {
	if m.scanner.isCut {
		return ""
	}
	return string(m.scanner.pending)
}

func undoKeyboard(stack []int) (out string) {
	if len(stack) > 1 {
		out = fmt.Sprintf("\x1b[<%du", len(stack)-1)
	}
	if stack[0] != 0 {
		out += "\x1b[=0;1u"
	}
	return out
}

func redoKeyboard(stack []int) (out string) {
	if stack[0] != 0 {
		out = fmt.Sprintf("\x1b[=%d;1u", stack[0])
	}
	for _, flags := range stack[1:] {
		out += fmt.Sprintf("\x1b[>%du", flags)
	}
	return out
}
