#!/bin/bash
# Installs Claude Code and Codex from npm, and drives them in the lab: test-agents.sh FOLDER
# FOLDER keeps them for the next time. CLAUDE_VERSION and CODEX_VERSION choose other versions than the latest.
set -euo pipefail

folder=${1:?name a folder for the coding agents}
read -ra as_root <<<"${AS_ROOT:-env}"

npm install --prefix "$folder" --no-audit --no-fund --ignore-scripts \
	"@anthropic-ai/claude-code@${CLAUDE_VERSION:-latest}" "@openai/codex@${CODEX_VERSION:-latest}"
# This one install script is needed: it puts the native program in place.
(cd "$folder/node_modules/@anthropic-ai/claude-code" && node install.cjs)
npm ls --prefix "$folder"

go test -c -o .build/agents.test ./e2e
cd e2e
"${as_root[@]}" E2E_DAEMON= E2E_AGENTS="$folder" \
	../.build/agents.test -test.v -test.timeout 20m -test.run '^TestRealAgents$'
