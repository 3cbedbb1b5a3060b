package tui

import (
	"charm.land/lipgloss/v2"
)

// A tone is what a piece of text means. Colour only repeats what words and marks say.
type tone int

const (
	plain tone = iota
	quiet
	accent
	waiting
	good
	bad
	urgent
	tones
)

type theme [tones]lipgloss.Style

// newTheme takes the terminal's own colours until its background is known.
func newTheme(name string) (t theme) {
	colours := map[tone]string{accent: "6", waiting: "3", good: "2", bad: "1", urgent: "5"}
	switch name {
	case "dark":
		colours = map[tone]string{quiet: "247", accent: "81", waiting: "221", good: "114", bad: "210", urgent: "213"}
	case "light":
		colours = map[tone]string{quiet: "241", accent: "25", waiting: "94", good: "22", bad: "124", urgent: "90"}
	}
	for each, colour := range colours {
		t[each] = t[each].Foreground(lipgloss.Color(colour))
	}
	t[accent], t[urgent] = t[accent].Bold(true), t[urgent].Bold(true).Reverse(true)
	return t
}
