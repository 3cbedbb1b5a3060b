package gateway

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/openshell/openshell/internal/pgtest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// firstAnswers makes every call with some of its request's fields set, and returns the first answer of each.
func (b *bench) firstAnswers(fields map[protoreflect.Name]string) (answers []string) {
	for _, method := range methods() {
		if method.Name() == "OpenSandbox" { // it would change the sandbox
			continue
		}
		request, response := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
		for name, value := range fields {
			if field := method.Input().Fields().ByName(name); field != nil {
				request.Set(field, protoreflect.ValueOf(value))
			}
		}
		ctx, cancel := context.WithCancel(b.ctx)
		name := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
		stream := must(b.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, name))(b.t)
		_ = stream.SendMsg(request) // the answer says why
		err := stream.RecvMsg(response)
		cancel()
		answers = append(answers, fmt.Sprint(method.Name(), response, err))
	}
	return answers
}

// An agent's answers must be the same whether or not other sandboxes exist.
func TestAnAgentLearnsNothingOfOtherSandboxes(t *testing.T) {
	t.Parallel()
	for name, database := range map[string]func(testing.TB) string{"sqlite": sqliteFile, "postgres": pgtest.Start} {
		t.Run(name, func(t *testing.T) {
			b := start(t, Config{Database: database(t)}, impatient)
			b.grant(denial("own.example", curl))
			agent, place := b.holding(b.token("runner", "agent", "box", "secret-*")), &controlv1.Place{Directory: "/src/secret"}
			observe := func() []string {
				return append(
					append(
						agent.firstAnswers(map[protoreflect.Name]string{"name": b.name, "sandbox_id": b.id}),
						agent.firstAnswers(map[protoreflect.Name]string{"name": "secret", "sandbox_id": b.id})...),
					fmt.Sprint(agent.FindSandbox(b.ctx, &controlv1.FindSandboxRequest{Place: place})),
					fmt.Sprint(agent.FindSandbox(b.ctx, &controlv1.FindSandboxRequest{Place: place, OrLastUsed: true})),
					fmt.Sprint(agent.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Name: "secret"})),
					fmt.Sprint(agent.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Place: place})),
					fmt.Sprint(agent.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Place: &controlv1.Place{Directory: "/tmp/secret"}})))
			}
			alone := observe()
			contains(t, "the answers", strings.Join(alone, "\n"), `unchecked_sandbox_ids:"`+b.id)

			must(b.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Place: place}))(t)
			b.in("secret").grant(denial("other.example", curl))
			for i, answer := range observe() {
				equal(t, "beside another sandbox", answer, alone[i])
			}
		})
	}
}
