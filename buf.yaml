version: v2
modules:
  - path: proto
  - path: agent/internal/state/schema
lint:
  use: [STANDARD]
  # These names are fixed by NVIDIA OpenShell's wire format.
  ignore_only:
    SERVICE_SUFFIX: [proto/openshell/v1/openshell.proto]
    RPC_RESPONSE_STANDARD_NAME: [proto/openshell/v1/openshell.proto]
breaking:
  use: [FILE]
