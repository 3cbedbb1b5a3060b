name: openshell
description: Confine the run steps of a job under a committed network policy.
inputs:
  policy:
    description: The policy file. In learning mode it may be missing.
    default: openshell.yaml
  mode:
    description: enforce, or learn. A job that learns is not confined.
    default: enforce
  fail-on-denial:
    description: Whether a step fails if it succeeded, but something was denied.
    default: "true"
  binary:
    description: An openshell that is on the runner already. Without it, the action's own checkout is built.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/action/start.sh"'
      env:
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_MODE: ${{ inputs.mode }}
        INPUT_FAIL_ON_DENIAL: ${{ inputs.fail-on-denial }}
        INPUT_BINARY: ${{ inputs.binary }}
