package secrets

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/l7"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	hashHeader      = "X-Amz-Content-Sha256"
	tokenHeader     = "X-Amz-Security-Token"
	dateHeader      = "X-Amz-Date"
	unsignedPayload = "UNSIGNED-PAYLOAD"
	// maxHashedBytes bounds a body whose hash the client does not state.
	maxHashedBytes = 10 << 20
)

var (
	signature = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^AWS4-HMAC-SHA256 +Credential=([^/]+)/\d+/([\w-]+)/([\w-]+)/aws4_request, *SignedHeaders=([^,]*)`)
	})
	regionInHost = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`[.-]([a-z]{2}(?:-[a-z]+)+-\d)\.`) })
)

// A scope is what a request is signed for.
type scope struct {
	region, service string
	headers         []string
	// mode is an endpoint's credential_signing, or empty.
	mode string
}

// signForAWS signs a request that the client has signed with placeholders, or that its endpoint wants signed.
func (x *Exchange) signForAWS(ctx context.Context) error {
	var endpoint *sandboxv1.NetworkEndpoint
	for _, e := range x.Terms.Endpoints {
		if e.GetCredentialSigning() != "" {
			endpoint = e
		}
	}
	keyID := x.usableNamed(credential.AWSKeyID)
	if keyID == nil && endpoint != nil {
		return errors.New("its endpoint has credential_signing, but no keys of AWS are bound to this host")
	} else if keyID == nil {
		return nil
	}
	s := scope{mode: endpoint.GetCredentialSigning()}
	sent := signature().FindStringSubmatch(x.Header.Get(credential.Authorization))
	if endpoint == nil && (sent == nil || !isPlaceholder(sent[1], keyID.tag)) {
		return nil
	}
	if sent != nil {
		s.region, s.service, s.headers = sent[2], sent[3], strings.Split(sent[4], ";")
	} else if inHost := regionInHost().FindStringSubmatch(x.To.Host); inHost != nil {
		s.region = inHost[1]
	}
	s.region, s.service = cmp.Or(endpoint.GetSigningRegion(), s.region, "us-east-1"), cmp.Or(endpoint.GetSigningService(), s.service)
	keys, err := x.awsKeys(ctx)
	if err != nil {
		return err
	}
	return x.sign(ctx, keys, s)
}

func (x *Exchange) usableNamed(name string) *secret {
	if at := slices.IndexFunc(x.usable, func(s *secret) bool { return s.Name == name }); at >= 0 {
		return x.usable[at]
	}
	return nil
}

func (x *Exchange) awsKeys(ctx context.Context) (keys aws.Credentials, _ error) {
	for _, key := range []struct {
		name  string
		value *string
	}{{credential.AWSKeyID, &keys.AccessKeyID}, {credential.AWSSecretKey, &keys.SecretAccessKey}, {credential.AWSSessionToken, &keys.SessionToken}} {
		if s := x.usableNamed(key.name); s != nil {
			k, err := x.use(ctx, s)
			if err != nil {
				return keys, err
			}
			*key.value = k.Text
		}
	}
	if keys.SecretAccessKey == "" {
		return keys, errors.New(credential.AWSSecretKey + " is not bound to this host")
	}
	return keys, nil
}

func (x *Exchange) sign(ctx context.Context, keys aws.Credentials, s scope) error {
	hash, err := x.payloadHash(s)
	if err != nil {
		return err
	}
	path, query, _ := strings.Cut(x.Target, "?")
	authority := cmp.Or(x.Authority, x.To.Host)
	request := &http.Request{
		Method: x.Method, Host: authority, Header: http.Header{},
		URL: &url.URL{Host: authority, Opaque: "//" + authority + path, RawQuery: query},
	}
	for name, value := range x.Header.All {
		lower := strings.ToLower(name)
		if (slices.Contains(s.headers, lower) || strings.HasPrefix(lower, "x-amz-")) && lower != "host" && lower != "content-length" {
			request.Header.Add(name, value)
		}
	}
	request.Header.Del(tokenHeader)
	// S3 alone signs the path as it is sent.
	isS3 := func(o *v4.SignerOptions) { o.DisableURIPathEscaping = strings.HasPrefix(s.service, "s3") }
	if err := v4.NewSigner(isS3).SignHTTP(ctx, keys, request, hash, s.service, s.region, time.Now()); err != nil {
		return errors.New("it cannot be signed for AWS")
	}
	for _, name := range []string{credential.Authorization, dateHeader, tokenHeader} {
		if x.Header = x.Header.Without(name); request.Header.Get(name) != "" {
			x.Header = x.Header.With(name, request.Header.Get(name))
		}
	}
	x.isSigned = true
	return nil
}

// payloadHash returns what the signature says of the body. A hash that the client states is taken as it is, so
// that the body can stream. The server checks that.
func (x *Exchange) payloadHash(s scope) (hash string, err error) {
	stated := x.Header.Get(hashHeader)
	switch {
	case strings.HasPrefix(stated, "STREAMING-AWS4"):
		return "", errors.New("its chunks are signed one by one, which cannot be done again; turn the client's payload signing off")
	case strings.HasPrefix(stated, "STREAMING-"):
		return stated, nil
	case s.mode == "sigv4:no_body":
		hash = unsignedPayload
	case stated != "" && x.NewBody == nil && (s.mode != "sigv4:body" || stated != unsignedPayload):
		return stated, nil
	default:
		if hash, err = x.hashBody(); err != nil {
			return "", err
		}
	}
	if stated != "" || s.mode != "" {
		x.Header = x.Header.With(hashHeader, hash)
	}
	return hash, nil
}

func (x *Exchange) hashBody() (_ string, err error) {
	body := x.NewBody
	if body == nil && x.Body != nil {
		body, err = x.Body.Read(maxHashedBytes)
	}
	if errors.Is(err, l7.ErrTooLarge) {
		return "", fmt.Errorf("its body is over the limit of %d MiB for signing, and it has no header %s", maxHashedBytes>>20, hashHeader)
	}
	sum := sha256.Sum256(body)
	return hex.EncodeToString(sum[:]), err
}
