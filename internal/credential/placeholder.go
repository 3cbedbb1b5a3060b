package credential

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strings"
	"time"
)

// Marker is in every placeholder.
const Marker = "openshell"

// prefixes say what kind of token a value is, and clients check them. Of two that start alike, the longer comes first.
var prefixes = []string{
	"ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "npm_", "pypi-", "hf_", "AIza", "AKIA", "ASIA",
	"sk-ant-api03-", "sk-ant-oat01-", "sk-ant-ort01-", "sk-ant-", "sk-proj-", "sk-svcacct-", "sk-", "sk_live_", "sk_test_",
	"xoxb-", "xoxp-", "xapp-",
}

func prefixOf(value string) string {
	for _, prefix := range prefixes {
		if strings.HasPrefix(value, prefix) {
			return prefix
		}
	}
	return ""
}

// Tag returns the part that all placeholders of one secret share. id tells a run's secrets apart.
//
// It does not depend on the value, so it gives nothing away, and a client that remembers a key finds the same in the
// next run. Nor need it be hard to guess: it stands for a secret only in a run that has the binding.
func Tag(id string) string { return fmt.Sprintf("%s%.6x", Marker, sha256.Sum256([]byte(id))) }

// Placeholder returns what a sandbox holds for a value. It has the value's known prefix, and its length unless that is
// too short. That of a JSON Web Token keeps the claims, which clients read, and lacks only the signature.
func Placeholder(id, value string) string {
	kept := prefixOf(value)
	if claimsOf(value) != nil {
		kept = value[:strings.LastIndex(value, ".")+1]
	}
	kept += Tag(id)
	return kept + strings.Repeat("0", max(len(value)-len(kept), 0))
}

// Mask returns the placeholder of a value, cut to the value's length.
func Mask(id, value string) string { return Placeholder(id, value)[:len(value)] }

type claims struct {
	Expires float64 `json:"exp"`
}

// claimsOf returns nil unless a value is a signed JSON Web Token.
func claimsOf(value string) *claims {
	parts := strings.Split(value, ".")
	if len(parts) != 3 || !strings.HasPrefix(value, "eyJ") || parts[2] == "" {
		return nil
	}
	payload, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(parts[1], "="))
	var c claims
	if err != nil || json.Unmarshal(payload, &c) != nil {
		return nil
	}
	return &c
}

// Expiry returns when a value is to be read again: after some time, or sooner if it says that it ends sooner.
func Expiry(value string, longest time.Duration) time.Time {
	const margin, shortest = 30 * time.Second, time.Second
	if c := claimsOf(value); c != nil && c.Expires > 0 {
		longest = min(longest, max(time.Until(time.Unix(int64(c.Expires), 0))-margin, shortest))
	}
	return time.Now().Add(longest)
}
