// Package docs has only a test, of the links in the manual.
package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock   = regexp.MustCompile("(?ms)^```.*?^```")
	codeSpan    = regexp.MustCompile("`[^`]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.+)$`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

// readProse returns a page without its code blocks.
func readProse(t *testing.T, page string) string {
	t.Helper()
	content, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	return codeBlock.ReplaceAllString(string(content), "")
}

// anchors returns the anchors that GitHub gives to a page's headings.
func anchors(t *testing.T, page string) []string {
	t.Helper()
	var all []string
	for _, match := range heading.FindAllStringSubmatch(readProse(t, page), -1) {
		words := punctuation.ReplaceAllString(strings.ToLower(match[1]), "")
		all = append(all, strings.ReplaceAll(words, " ", "-"))
	}
	return all
}

// relativeLinks returns the targets of a page's links into the repository.
func relativeLinks(t *testing.T, page string) []string {
	t.Helper()
	var targets []string
	text := codeSpan.ReplaceAllString(readProse(t, page), "")
	for _, match := range link.FindAllStringSubmatch(text, -1) {
		if !strings.Contains(match[1], "://") {
			targets = append(targets, match[1])
		}
	}
	return targets
}

// manualPages returns every page under docs/.
func manualPages(t *testing.T) []string {
	t.Helper()
	var pages []string
	err := filepath.WalkDir(".", func(path string, _ os.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			pages = append(pages, path)
		}
		return err
	})
	if err != nil || len(pages) == 0 {
		t.Fatalf("found %d pages, with the error %v", len(pages), err)
	}
	return pages
}

func TestEveryLinkResolves(t *testing.T) {
	for _, page := range append(manualPages(t), "../README.md", "../CHANGELOG.md") {
		for _, target := range relativeLinks(t, page) {
			path, anchor, hasAnchor := strings.Cut(target, "#")
			file := page
			if path != "" {
				file = filepath.Join(filepath.Dir(page), path)
			}
			if _, err := os.Stat(file); err != nil {
				t.Errorf("%s links to %s: %v", page, target, err)
				continue
			}
			if hasAnchor && !slices.Contains(anchors(t, file), anchor) {
				t.Errorf("%s links to %s, but that page has no such heading", page, target)
			}
		}
	}
}

func TestTheReadmeListsEveryPage(t *testing.T) {
	listed := relativeLinks(t, "../README.md")
	for _, page := range manualPages(t) {
		if !slices.Contains(listed, "docs/"+page) {
			t.Errorf("the README does not link to docs/%s", page)
		}
	}
}
