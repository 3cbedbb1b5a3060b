package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

// runClient is what this program does when a test starts it inside a sandbox.
func runClient(kind, target string, more []string) {
	switch kind {
	case "get":
		must(io.Copy(os.Stdout, must(http.Get(target)).Body)) //nolint:bodyclose // the process ends
	case "websocket":
		conn, reply := must(websocket.Dial(target, "", "http://localhost")), ""
		for _, message := range []string{"one", "two"} {
			check(websocket.Message.Send(conn, message))
			check(websocket.Message.Receive(conn, &reply))
			fmt.Print(reply)
		}
	case "mcp":
		callTools(target, more[0])
	case "talk":
		talk(target, more[0])
	case "each":
		getEach()
	case "scripted":
		runScriptedClient()
	case "grpc":
		callHealth(target)
	default:
		runLoad(kind, target, more)
	}
}

// getEach fetches each URL on stdin with one client. Like a probe, it first answers a sum.
func getEach() {
	lines := bufio.NewScanner(os.Stdin)
	lines.Scan()
	fmt.Println(2)
	for lines.Scan() {
		response, err := http.Get(lines.Text())
		check(err)
		must(io.Copy(os.Stdout, response.Body))
		response.Body.Close()
	}
}

func callHealth(target string) {
	security := credentials.NewTLS(nil)
	if !strings.HasSuffix(target, ":443") {
		security = insecure.NewCredentials()
	}
	health, ctx := grpc_health_v1.NewHealthClient(must(grpc.NewClient("passthrough:///"+target, grpc.WithTransportCredentials(security)))), context.Background()
	var trailer metadata.MD
	fmt.Println(must(health.Check(ctx, &grpc_health_v1.HealthCheckRequest{}, grpc.Trailer(&trailer))).GetStatus(), trailer.Get("own"))
	fmt.Println(must(must(health.Watch(ctx, &grpc_health_v1.HealthCheckRequest{})).Recv()).GetStatus())
	_, err := health.Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: "absent"})
	fmt.Println(err)
	_, err = health.List(ctx, &grpc_health_v1.HealthListRequest{})
	fmt.Println(err)
}
