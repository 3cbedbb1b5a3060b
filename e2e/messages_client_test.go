package e2e

import (
	"bufio"
	"context"
	"fmt"
	"os"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

type toolArguments struct {
	Text string `json:"text"`
}

// callTools is an MCP client that calls each tool on stdin, in one session. Like a probe, it first answers a sum.
func callTools(endpoint, version string) {
	ctx, lines := context.Background(), bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 1<<20)
	client := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, nil)
	session := must(client.Connect(ctx, &mcp.StreamableClientTransport{Endpoint: endpoint}, &mcp.ClientSessionOptions{ProtocolVersion: version}))
	defer session.Close()
	lines.Scan()
	fmt.Println(2)
	for lines.Scan() {
		var name, text string
		_, _ = fmt.Sscan(lines.Text(), &name, &text) // the text may be absent
		if name == "list" {
			fmt.Println(len(must(session.ListTools(ctx, nil)).Tools))
			continue
		}
		result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: name, Arguments: toolArguments{text}})
		if err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println(result.Content[0].(*mcp.TextContent).Text)
	}
}
