package cli

import (
	"fmt"
	"io"
	"strings"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/openshell/openshell/internal/presets"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// A presetAnswer is a person's decision. Its zero value leaves the preset pending.
type presetAnswer struct {
	verdict    controlv1.Verdict
	everywhere bool
	// shown is printed in place of the key.
	shown string
}

// askAboutPreset shows what a coding agent needs, and takes one key. It asks nothing without a terminal.
func (r *runner) askAboutPreset(install *presets.Install, parts []presetPart) (presetAnswer, error) {
	canAsk := r.hasKeyboard()
	if canAsk || !r.quiet {
		r.describePreset(install, parts)
	}
	if !canAsk {
		return presetAnswer{}, nil
	}
	question := "Allow it? [E]verywhere, in this [p]roject, or [n]o: "
	answers := map[string]presetAnswer{
		"p": {controlv1.Verdict_VERDICT_APPROVE, false, "in this project"},
		"n": {controlv1.Verdict_VERDICT_REJECT, false, "no"},
	}
	if install.IsLocal {
		question = "Allow it? In this [p]roject, or [n]o: "
	} else {
		everywhere := presetAnswer{controlv1.Verdict_VERDICT_APPROVE, true, "everywhere"}
		answers["e"], answers["\r"] = everywhere, everywhere
	}
	answer, err := r.readPresetAnswer(question, answers)
	fmt.Fprintln(r.stderr, answer.shown)
	return answer, err
}

func (r *runner) describePreset(install *presets.Install, parts []presetPart) {
	r.notice("%s needs this, for itself and all that it starts:", install.Title)
	lines := []string{"program  " + strings.Join(install.Programs, ", ")}
	for _, part := range parts {
		lines = append(lines, part.lines...)
	}
	for _, line := range lines {
		fmt.Fprintln(r.stderr, "  "+text.Printable(line))
	}
	if install.IsLocal {
		r.notice("warning: this project or a temporary folder decides what that program is, so it may not be %s", install.Title)
	}
}

// hasKeyboard reports whether a person would see a question, and this process would get the answer.
func (r *runner) hasKeyboard() bool {
	foreground, err := unix.IoctlGetInt(int(r.stdin.Fd()), unix.TIOCGPGRP)
	return err == nil && foreground == unix.Getpgrp() && term.IsTerminal(int(r.stderr.Fd()))
}

// readPresetAnswer drops what was typed before the question. It takes only a key that comes by itself, and so no paste or escape sequence.
func (r *runner) readPresetAnswer(question string, answers map[string]presetAnswer) (presetAnswer, error) {
	const interrupt, endOfFile = "\x03", "\x04"
	keyboard := int(r.stdin.Fd())
	saved, err := term.MakeRaw(keyboard)
	if err != nil {
		return presetAnswer{}, fmt.Errorf("ask about the preset: %w", err)
	}
	defer term.Restore(keyboard, saved) //nolint:errcheck // it fails only if the terminal is gone
	if err := unix.IoctlSetInt(keyboard, unix.TCFLSH, unix.TCIFLUSH); err != nil {
		return presetAnswer{}, fmt.Errorf("ask about the preset: %w", err)
	}
	_, _ = io.WriteString(r.stderr, question)
	for buffer := make([]byte, 4096); ; {
		n, err := r.stdin.Read(buffer)
		key := strings.ToLower(string(buffer[:n]))
		if err != nil || key == interrupt || key == endOfFile {
			return presetAnswer{}, exitError{code: 128 + int(unix.SIGINT)}
		}
		if answer, isAnswer := answers[key]; isAnswer {
			return answer, nil
		}
	}
}
