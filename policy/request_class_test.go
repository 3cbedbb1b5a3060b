package policy

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func drawInspected(t *rapid.T) string {
	oneOf := func(texts ...string) string { return rapid.SampledFrom(texts).Draw(t, "key") }
	matchers := func(form string) string {
		return strings.Join(rapid.SliceOfN(rapid.Custom(func(t *rapid.T) string {
			return fmt.Sprintf(form, rapid.SampledFrom([]string{"GET", "POST", "'*'"}).Draw(t, "method"),
				rapid.SampledFrom([]string{"/**", "/*", "/a/**", "/a/*", "/*/b", "/a", "/a%2Fb"}).Draw(t, "path"),
				rapid.SampledFrom([]string{"", "", ", query: {x: '1'}", ", query: {x: {any: ['1', '2*']}, y: '*'}"}).Draw(t, "query"))
		}), 1, 2).Draw(t, "rules"), ", ")
	}
	return "{host: a.test, port: 443, protocol: " + oneOf("rest", "rest", "rest", "websocket") + ", enforcement: " + oneOf("enforce", "audit") +
		oneOf("", ", path: /a/**", ", path: /*/b") + oneOf("", ", allow_encoded_slash: true") +
		", rules: [" + matchers("{allow: {method: %s, path: '%s'%s}}") + "]" + oneOf("", ", deny_rules: ["+matchers("{method: %s, path: '%s'%s}")+"]") + "}"
}

func TestRequestsOfOneClassGetOneDecision(t *testing.T) {
	compared := 0
	rapid.Check(t, func(t *rapid.T) {
		endpoints := rapid.SliceOfN(rapid.Custom(drawInspected), 1, 2).Draw(t, "endpoints")
		engine := mustEngine(t, mustParse(t, "network_policies: {r: {endpoints: ["+strings.Join(endpoints, ", ")+"], binaries: [{path: /**}]}}"))
		type judged struct {
			*Request
			Decision
		}
		first := map[string]judged{}
		check := func(method, target string) {
			request, err := ParseRequest(method, target)
			if err != nil {
				t.Fatal(err)
			}
			decision, err := engine.Decide(t.Context(), Connection{Host: "a.test", Port: 443, Program: curl, Request: request})
			if err != nil {
				t.Fatal(err)
			}
			class := engine.RequestClass("a.test", 443, request)
			if other, known := first[class]; !known {
				first[class] = judged{request, decision}
			} else if compared++; !reflect.DeepEqual(decision, other.Decision) {
				t.Fatalf("%v is %+v, but %v is %+v", request, decision, other.Request, other.Decision)
			}
		}
		for _, path := range []string{"/", "/a", "/c", "/a/", "/a/b", "/a/c", "/c/b", "/c/c/c", "/a%2Fb", "/c%2Fc", "/c%5Cc", "/a%5Cb", "/a%2F%2Fb"} {
			check("GET", path)
		}
		for _, query := range []string{"x=1", "x=3", "x=1&x=3", "x=20&y=", "x=3&y=1", "y=1", "x=1&z;"} {
			check("GET", "/a/b?"+query)
		}
		check("POST", "/a/b")
	})
	if compared == 0 {
		t.Error("no two requests shared a class")
	}
}

func TestRequestsThatNoRuleTellsApartShareAClass(t *testing.T) {
	engine := mustEngine(t, mustParse(t, withEndpoint("host: a.test, port: 443, protocol: rest, rules: [{allow: {method: GET, path: /items/*}}]")))
	classOf := func(path, query string) string {
		return engine.RequestClass("a.test", 443, &Request{"GET", path, query})
	}
	if one := classOf("/items/1", ""); one != classOf("/items/2", "page=3") || one == engine.RequestClass("a.test", 443, nil) {
		t.Errorf("got %q and %q", one, classOf("/items/2", "page=3"))
	}
}
