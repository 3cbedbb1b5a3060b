name: Upload the learnt openshell policy
description: Upload the job's policy, with all that its steps have tried to reach, as an artifact.
inputs:
  name:
    description: The artifact's name.
    default: openshell-policy
runs:
  using: composite
  steps:
    - shell: bash
      run: openshell policy export "$OPENSHELL_NAME" --include-pending >"$RUNNER_TEMP/openshell/learnt/openshell.yaml"
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.name }}
        path: ${{ runner.temp }}/openshell/learnt/openshell.yaml
        if-no-files-found: error
