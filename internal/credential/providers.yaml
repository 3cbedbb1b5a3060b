# The built-in providers. docs/reference/credentials.md has the format.
- name: github
  title: GitHub
  variables: [GITHUB_TOKEN, GH_TOKEN, COPILOT_GITHUB_TOKEN]
  hosts: [
    api.github.com, github.com, uploads.github.com, raw.githubusercontent.com, "*.pkg.github.com",
    api.githubcopilot.com, "api.*.githubcopilot.com",
  ]
  base_urls: [GITHUB_API_URL, GITHUB_SERVER_URL]
- name: github-enterprise
  title: GitHub Enterprise
  variables: [GH_ENTERPRISE_TOKEN, GITHUB_ENTERPRISE_TOKEN]
  base_urls: [GH_HOST]
- name: gitlab
  title: GitLab
  variables: [GITLAB_TOKEN, GITLAB_ACCESS_TOKEN, GL_TOKEN, CI_JOB_TOKEN]
  hosts: [gitlab.com]
  headers: [PRIVATE-TOKEN, JOB-TOKEN]
  base_urls: [GITLAB_HOST, GL_HOST, GITLAB_URI, CI_SERVER_URL]
- name: anthropic
  title: Anthropic
  variables: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, CLAUDE_API_KEY, CLAUDE_CODE_OAUTH_TOKEN]
  hosts: [api.anthropic.com]
  headers: [X-Api-Key]
  base_urls: [ANTHROPIC_BASE_URL]
- name: openai
  title: OpenAI
  variables: [OPENAI_API_KEY, CODEX_API_KEY]
  hosts: [api.openai.com]
  base_urls: [OPENAI_BASE_URL, OPENAI_API_BASE]
- name: gemini
  title: Google's Gemini
  variables: [GEMINI_API_KEY, GOOGLE_API_KEY]
  hosts: [generativelanguage.googleapis.com, aiplatform.googleapis.com]
  headers: [X-Goog-Api-Key]
  base_urls: [GOOGLE_GEMINI_BASE_URL]
- name: huggingface
  title: Hugging Face
  variables: [HF_TOKEN, HUGGING_FACE_HUB_TOKEN]
  hosts: [huggingface.co, router.huggingface.co, api-inference.huggingface.co]
  base_urls: [HF_ENDPOINT]
# A request is signed again for its own host, so another customer's server under these names gets no key.
- name: aws
  title: AWS
  variables: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_SESSION_TOKEN]
  hosts: ["**.amazonaws.com", "**.amazonaws.com.cn", "**.api.aws"]
  base_urls: [AWS_ENDPOINT_URL, AWS_ENDPOINT_URL_*]
  keeps_hosts: true
