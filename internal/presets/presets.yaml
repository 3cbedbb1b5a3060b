# What each coding agent needs. docs/guide/coding-agent.md has the format.
# An entry starts with its name, which is also its command.
- name: claude
  title: Claude Code
  package: "@anthropic-ai/claude-code"
  hosts: [api.anthropic.com, claude.ai, claude.com, platform.claude.com]
  optional: [downloads.claude.ai, raw.githubusercontent.com, http-intake.logs.us5.datadoghq.com, browser-intake-us5-datadoghq.com]
  base_urls: [ANTHROPIC_BASE_URL]
  login: [$CLAUDE_CONFIG_DIR/.credentials.json, ~/.claude/.credentials.json]
  login_keys: ["*"]
  tokens:
    - {at: claudeAiOauth.accessToken, field: access_token, hosts: [api.anthropic.com, claude.ai, platform.claude.com, mcp-proxy.anthropic.com]}
    - {at: claudeAiOauth.refreshToken, field: refresh_token}
  token_urls: [platform.claude.com/v1/oauth/token, console.anthropic.com/v1/oauth/token]
  nested: true
- name: codex
  title: Codex
  package: "@openai/codex"
  hosts: [api.openai.com, chatgpt.com, auth.openai.com]
  optional: [ab.chatgpt.com, api.github.com, raw.githubusercontent.com]
  base_urls: [OPENAI_BASE_URL]
  login: [$CODEX_HOME/auth.json, ~/.codex/auth.json]
  login_keys: ["*"]
  tokens:
    - {at: OPENAI_API_KEY, hosts: [api.openai.com, chatgpt.com]}
    - {at: tokens.access_token, field: access_token, hosts: [chatgpt.com, api.openai.com]}
    - {at: tokens.refresh_token, field: refresh_token}
    - {at: tokens.id_token, field: id_token}
  token_urls: [auth.openai.com/oauth/token]
  nested: true
- name: gemini
  title: Gemini CLI
  package: "@google/gemini-cli"
  hosts: [generativelanguage.googleapis.com, cloudcode-pa.googleapis.com, oauth2.googleapis.com]
  optional: [play.googleapis.com]
  base_urls: [GOOGLE_GEMINI_BASE_URL, GOOGLE_VERTEX_BASE_URL, CODE_ASSIST_ENDPOINT]
  login: [$GEMINI_CLI_HOME/.gemini/oauth_creds.json, ~/.gemini/oauth_creds.json]
  # Google's library takes other keys for a credential that comes from a command.
  login_keys: ["*_token", token_type, scope, expiry_date, refresh_token_expires_in]
- name: copilot
  title: GitHub Copilot
  package: "@github/copilot"
  hosts: [
    api.githubcopilot.com, api.individual.githubcopilot.com, api.business.githubcopilot.com, api.enterprise.githubcopilot.com,
    api.github.com, github.com,
  ]
  optional: [
    telemetry.individual.githubcopilot.com, telemetry.business.githubcopilot.com, telemetry.enterprise.githubcopilot.com,
    copilot-telemetry.githubusercontent.com, collector.github.com, default.exp-tas.com,
  ]
  base_urls: [COPILOT_PROVIDER_BASE_URL]
  login: [$COPILOT_HOME/config.json, ~/.copilot/config.json]
  # The same file says which folders and plugins are trusted.
  login_keys: ["*[tT]okens", "*[lL]ogged*[uU]ser*"]
- name: opencode
  title: opencode
  package: opencode-ai
  hosts: [opencode.ai, models.opencode.ai, models.dev, api.anthropic.com, api.openai.com, chatgpt.com, auth.openai.com]
  base_urls: [ANTHROPIC_BASE_URL, OPENAI_BASE_URL]
  login: [$XDG_DATA_HOME/opencode/auth.json, ~/.local/share/opencode/auth.json]
  # * stops at a slash. A key that is a URL would have opencode fetch settings from there.
  login_keys: ["*"]
