package gateway

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// This file adapts the requests of NVIDIA OpenShell 0.0.x, so that no handler sees what this gateway lacks:
// workspaces, a global policy, settings and labels.

// workspace is the name of the only workspace.
const workspace = "default"

// refusedFields are those of NVIDIA OpenShell 0.0.x that ask for something that this gateway does not do.
var refusedFields = map[protoreflect.FullName]map[protowire.Number]string{
	"openshell.v1.UpdateConfigRequest": {
		4: noSettings,
		5: noSettings,
		7: "merge operations are not supported; send the whole policy, and no operations beside it",
		9: "the gateway keeps no annotations",
	},
}

const noSettings = "the gateway keeps no settings; they are flags of the daemon"

// ignoredFields are those of NVIDIA OpenShell 0.0.x that ask for nothing: a submission's statistics, and
// the parts of a proposal that only a gateway fills in.
var ignoredFields = map[protoreflect.FullName][]protowire.Number{
	"openshell.v1.SubmitPolicyAnalysisRequest": {5},
	"openshell.v1.DenialSummary":               {10, 11, 12, 13, 14, 17},
	"openshell.v1.PolicyChunk":                 {8, 11, 19, 21, 22, 23, 24},
}

// checkedAsPolicy are the messages whose unknown fields policy.Normalize refuses, so that a bad
// proposal does not fail its batch.
var checkedAsPolicy = []protoreflect.FullName{
	"openshell.sandbox.v1.SandboxPolicy", "openshell.sandbox.v1.NetworkPolicyRule",
}

// checkWire refuses a request that the gateway would misread, or would carry out only in part.
func checkWire(request proto.Message) error {
	message := request.ProtoReflect()
	if !strings.HasPrefix(string(message.Descriptor().FullName()), "openshell.") {
		return nil // health and reflection
	}
	if err := checkFields(message); err != nil {
		return err
	}
	if scoped, ok := request.(interface{ GetWorkspace() string }); ok {
		if err := checkWorkspace(scoped.GetWorkspace()); err != nil {
			return err
		}
	}
	if scoped, ok := request.(interface{ GetGlobal() bool }); ok && scoped.GetGlobal() {
		return status.Error(codes.InvalidArgument, "there is no global policy; name a sandbox")
	}
	if update, ok := request.(interface{ GetSettingKey() string }); ok && update.GetSettingKey() != "" {
		return status.Error(codes.InvalidArgument, noSettings)
	}
	if listing, ok := request.(interface{ GetLabelSelector() string }); ok && listing.GetLabelSelector() != "" {
		return status.Error(codes.InvalidArgument, "sandboxes have no labels to select by")
	}
	return nil
}

func checkWorkspace(name string) error {
	if name == "" || name == workspace {
		return nil
	}
	// NVIDIA OpenShell 0.1 sends a message under the string's number. Its first byte is the tag of field 1 or 2.
	if name[0] == 1<<3|byte(protowire.BytesType) || name[0] == 2<<3|byte(protowire.BytesType) {
		return tooNew("a workspace selector")
	}
	return status.Errorf(codes.NotFound, "there is no workspace %.80q; the only one is %q", name, workspace)
}

// checkFields refuses the unknown fields of a message, and of those inside it.
// A field whose type has changed is unknown too.
func checkFields(message protoreflect.Message) (err error) {
	name := message.Descriptor().FullName()
	if slices.Contains(checkedAsPolicy, name) {
		return nil
	}
	for unknown := message.GetUnknown(); len(unknown) > 0; {
		number, _, size := protowire.ConsumeField(unknown) // it has been parsed once, so it is whole
		if reason, refused := refusedFields[name][number]; refused {
			return status.Error(codes.InvalidArgument, reason)
		}
		if !slices.Contains(ignoredFields[name], number) {
			return tooNew(fmt.Sprintf("an unknown field %d in %s", number, name.Name()))
		}
		unknown = unknown[size:]
	}
	fields := message.Descriptor().Fields()
	for i := 0; i < fields.Len() && err == nil; i++ {
		if field := fields.Get(i); field.Message() != nil && message.Has(field) {
			err = checkValue(field, message.Get(field))
		}
	}
	return err
}

func checkValue(field protoreflect.FieldDescriptor, value protoreflect.Value) (err error) {
	switch {
	case field.IsMap():
		value.Map().Range(func(_ protoreflect.MapKey, element protoreflect.Value) bool {
			if field.MapValue().Message() != nil {
				err = checkFields(element.Message())
			}
			return err == nil
		})
	case field.IsList():
		for i := 0; i < value.List().Len() && err == nil; i++ {
			err = checkFields(value.List().Get(i).Message())
		}
	default:
		err = checkFields(value.Message())
	}
	return err
}

// tooNew returns the error for a request from a newer client.
// It is UNIMPLEMENTED, so that an agent that was upgraded before its gateway keeps its denials and tries again.
func tooNew(what string) error {
	return status.Errorf(codes.Unimplemented, "the request has %s, so its client is newer than this gateway, "+
		"which speaks the wire format of NVIDIA OpenShell 0.0.x and not that of 0.1", what)
}
