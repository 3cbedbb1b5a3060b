package e2e

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
)

// madeUpJWT is a token of one generation.
func madeUpJWT(kind string, generation int32) string {
	claims := base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"kind":%q,"n":%d,"exp":4102444800}`, kind, generation))
	return fmt.Sprintf("eyJhbGciOiJub25lIn0.%s.REAL%s%dsignature0123456789", claims, kind, generation)
}

// serveOAuth issues the tokens of the next generation for a code, or for the latest refresh token. Only the latest work at /v1/whoami.
func serveOAuth(tokenPath string, token func(kind string, generation int32) string) {
	var generation atomic.Int32
	generation.Store(1)
	outside.route(tokenPath, func(w http.ResponseWriter, r *http.Request) {
		var grant map[string]string
		if r.FormValue("grant_type") != "" {
			grant = map[string]string{"refresh_token": r.FormValue("refresh_token")}
		} else {
			_ = json.NewDecoder(r.Body).Decode(&grant) // then it is refused
		}
		if grant["code"] == "" && grant["refresh_token"] != token("refresh", generation.Load()) {
			http.Error(w, `{"error": "invalid_grant"}`, http.StatusBadRequest)
			return
		}
		n := generation.Add(1)
		check(json.NewEncoder(w).Encode(map[string]string{"access_token": token("access", n), "refresh_token": token("refresh", n), "scope": "all"}))
	})
	outside.route("/v1/whoami", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == "Bearer "+token("access", generation.Load()))
	})
}

// subscriber is a coding agent's use of its login. Its arguments are the file, the keys in it, the two URLs, and then its steps.
const subscriber = `
import json, sys, time, urllib.parse, urllib.request as web
path, group, access, refresh, token_url, api = sys.argv[1:7]
def grant(body, kind="application/json"):
    answer = json.load(web.urlopen(web.Request(token_url, body.encode(), {"Content-Type": kind})))
    print(answer)
    return answer
def save(answer):
    json.dump({group: {access: answer["access_token"], refresh: answer["refresh_token"], "at": time.time()}}, open(path, "w"))
def login():
    return json.load(open(path))[group]
for step in sys.argv[7:]:
    if step == "login":
        save(grant('{"code": "1"}'))
    elif step == "refresh":
        save(grant(json.dumps({"refresh_token": login()[refresh]})))
    elif step == "refresh-and-die":
        grant(urllib.parse.urlencode({"grant_type": "refresh_token", "refresh_token": login()[refresh]}), "application/x-www-form-urlencoded")
    elif step == "move":
        json.dump({group: login(), "other": {"token": login()[refresh]}}, open(path, "w"))
    elif step == "use":
        print(login(), web.urlopen(web.Request(api, headers={"Authorization": "Bearer " + login()[access]})).read().decode())
`

func TestASubscriptionIsRefreshedOutside(t *testing.T) {
	claudeToken := func(kind string, generation int32) string {
		return fmt.Sprintf("sk-ant-oat01-REAL%s%d-0123456789abcdef", kind, generation)
	}
	for _, agent := range []struct {
		name, file, keys, tokenURL, api string
		token                           func(string, int32) string
	}{
		{"claude", ".claude/.credentials.json", "claudeAiOauth accessToken refreshToken", "platform.claude.com/v1/oauth/token", "api.anthropic.com", claudeToken},
		{"codex", ".codex/auth.json", "tokens access_token refresh_token", "auth.openai.com/oauth/token", "chatgpt.com", madeUpJWT},
	} {
		l := newPresetLab(t, "cp /bin/bash .local/bin/codex")
		_, tokenPath, _ := strings.Cut(agent.tokenURL, "/")
		serveOAuth("/"+tokenPath, agent.token)
		_, approval, _ := strings.Cut(l.run(agent.name, "-c", "").stderr, "allow it with: ")
		approval, _, _ = strings.Cut(approval, "\n")
		l.exec(bash, "-c", approval).succeeds()
		client := fmt.Sprintf("%s %s ~/%s %s https://%s https://%s/v1/whoami ", python, l.file("subscriber.py", subscriber), agent.file, agent.keys, agent.tokenURL, agent.api)
		inside := func(steps string) outcome {
			return l.run(agent.name, "-ec", client+steps+"; true").succeeds().omits("REAL").omits("openshell:").omits("false")
		}

		inside("login use").prints("true")
		l.atHome("cat "+agent.file).prints(agent.token("access", 2), agent.token("refresh", 2))
		inside("use refresh use refresh use")
		l.atHome(client + "use refresh").prints("true")
		inside("use refresh-and-die")
		l.atHome(client + "use refresh").prints("true")
		inside("move")
		l.atHome("grep -o REALrefresh " + agent.file).gives("REALrefresh\n")
		l.as(0).exec("/usr/bin/grep", "-rls", "--devices=skip", "REAL[ar]", l.home).gives("")
	}
}
