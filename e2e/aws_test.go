package e2e

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
)

const (
	awsKeyID  = "AKIAMADEUP0123456789"
	awsSecret = "madeUp/secret+key0123456789abcdefghijklmn"
	awsToken  = "madeUpSessionToken//////////0123456789=="
)

var awsSignature = regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)$`)

// hasValidSignature follows AWS's description of Signature Version 4, and uses no SDK.
func hasValidSignature(r *http.Request, body []byte) bool {
	sent := awsSignature.FindStringSubmatch(r.Header.Get("Authorization"))
	if sent == nil || sent[1] != awsKeyID || r.Header.Get("X-Amz-Security-Token") != awsToken {
		return false
	}
	hash, scope := fmt.Sprintf("%x", sha256.Sum256(body)), sent[2]
	if stated := r.Header.Get("X-Amz-Content-Sha256"); strings.Contains(stated, "UNSIGNED") {
		hash = stated
	}
	path := r.URL.EscapedPath()
	if !strings.Contains(scope, "/s3/") {
		path = strings.ReplaceAll(path, "%", "%25")
	}
	canonical := r.Method + "\n" + path + "\n" + strings.ReplaceAll(r.URL.Query().Encode(), "+", "%20") + "\n"
	r.Header.Set("Host", r.Host)
	for name := range strings.SplitSeq(sent[3], ";") {
		canonical += name + ":" + strings.Join(r.Header.Values(name), ",") + "\n"
	}
	toSign := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", r.Header.Get("X-Amz-Date"), scope, sha256.Sum256([]byte(canonical+"\n"+sent[3]+"\n"+hash)))
	key := []byte("AWS4" + awsSecret)
	for _, part := range append(strings.Split(scope, "/"), toSign) {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(part))
		key = mac.Sum(nil)
	}
	return fmt.Sprintf("%x", key) == sent[4]
}

const awsClient = `
import botocore.session, botocore.config
def client(service):
    return botocore.session.get_session().create_client(service, "eu-north-1", config=botocore.config.Config(retries={"max_attempts": 0}))
client("s3").put_object(Bucket="shop", Key="a b/é+x", Body=b"x" * 12_000_000, Metadata={"kind": "test"})
client("s3").get_object(Bucket="shop", Key="a b", VersionId="v 1/2")
client("lambda").invoke(FunctionName="arn:aws:lambda:eu-north-1:123456789012:function:f", Payload=b"{}")
client("dynamodb").list_tables()
`

func TestRequestsToAWSAreSignedAgain(t *testing.T) {
	l := newLab(t).with("AWS_ACCESS_KEY_ID="+awsKeyID, "AWS_SECRET_ACCESS_KEY="+awsSecret, "AWS_SESSION_TOKEN="+awsToken, "AWS_CA_BUNDLE="+trustFile(),
		"AWS_EC2_METADATA_DISABLED=true")
	outside.route("/", func(w http.ResponseWriter, r *http.Request) {
		if hasValidSignature(r, must(io.ReadAll(r.Body))) {
			outside.note("signed %s", r.Header.Get("Authorization"))
		} else {
			w.WriteHeader(http.StatusForbidden)
		}
	})
	l.exec(python, "-c", awsClient).succeeds()
	l.setRules(allow("host: '**.amazonaws.com', port: 443", "/**"))
	l.run(python, "-c", awsClient).succeeds().omits("openshell:")
	l.reached("signed", 8)
	l.run("env").omits(awsKeyID).omits(awsSecret).omits(awsToken)

	const own = `curl -fsS --aws-sigv4 aws:amz:eu-north-1:sqs -d Action=List https://sqs.eu-north-1.amazonaws.com/ `
	l.runScript(own + `-u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY`).succeeds()
	l.runScript(own + `-u another:key`).fails()
	l.runScript(own + `-u $AWS_ACCESS_KEY_ID:x -H 'X-Amz-Content-Sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD'`).fails().says("signed one by one")
	for _, mode := range []string{"sigv4", "sigv4:body", "sigv4:no_body"} {
		outside.forget()
		l.setRules(allow("host: bedrock.us-west-2.amazonaws.com, port: 443, signing_service: bedrock, credential_signing: '"+mode+"'", curl))
		l.curl("-f", "-d", "{}", "https://bedrock.us-west-2.amazonaws.com/model/a").succeeds()
		l.reached("/us-west-2/bedrock/", 1)
	}
}
