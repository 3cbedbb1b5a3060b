# The jobs that the advisor recognises. The first that matches counts. docs/reference/advisor.md has the format.
- job: pip or uv installing Python packages
  programs: [pip, "pip[0-9]*", pipx, uv, uvx, poetry, pdm, "python", "python[0-9]*"]
  hosts: [pypi.org]
  next: [files.pythonhosted.org]
- job: cargo fetching crates
  programs: [cargo]
  hosts: [index.crates.io, crates.io]
  next: [static.crates.io]
- job: Maven or Gradle fetching libraries
  programs: [mvn, mvnw, mvnd, gradle, gradlew, java]
  hosts: [repo.maven.apache.org, repo1.maven.org]
- job: Gradle fetching plugins
  programs: [gradle, gradlew, java]
  hosts: [plugins.gradle.org]
  next: [plugins-artifacts.gradle.org, repo.maven.apache.org]
- job: the Gradle wrapper fetching Gradle
  programs: [gradle, gradlew, java]
  hosts: [services.gradle.org]
  next: [github.com, release-assets.githubusercontent.com]
- job: RubyGems or Bundler installing gems
  programs: [gem, "gem[0-9]*", bundle, "bundle[0-9]*", bundler, ruby, "ruby[0-9]*"]
  hosts: [rubygems.org, index.rubygems.org]
  next: [rubygems.org, index.rubygems.org]
- job: gh using GitHub
  programs: [gh]
  hosts: [api.github.com, github.com, uploads.github.com]
  next: [api.github.com]
- job: git using GitHub
  programs: [git, "git-*"]
  hosts: [github.com, "github.com:22", ssh.github.com]
- job: git or glab using GitLab
  programs: [git, "git-*", glab]
  hosts: [gitlab.com, "gitlab.com:22"]
- job: git using Bitbucket
  programs: [git, "git-*"]
  hosts: [bitbucket.org, "bitbucket.org:22"]
- job: git using Codeberg
  programs: [git, "git-*"]
  hosts: [codeberg.org, "codeberg.org:22"]
- job: a pull of container images from Docker Hub
  programs: &pullers [docker, dockerd, podman, buildah, buildkitd, skopeo, crane, nerdctl, oras, regctl]
  hosts: [registry-1.docker.io, index.docker.io]
  next: [auth.docker.io, production.cloudfront.docker.com]
- job: a pull of container images from GitHub
  programs: *pullers
  hosts: [ghcr.io]
  next: [pkg-containers.githubusercontent.com]
- job: a pull of container images from Quay
  programs: *pullers
  hosts: [quay.io]
  next: [cdn.quay.io, cdn01.quay.io, cdn02.quay.io, cdn03.quay.io, cdn04.quay.io, cdn05.quay.io, cdn06.quay.io]
- job: a download from Hugging Face
  programs: [hf, huggingface-cli, python, "python[0-9]*", git-lfs]
  hosts: [huggingface.co]
  next: [
    cas-server.xethub.hf.co, cas-server.xethub-eu.hf.co, transfer.xethub.hf.co, transfer.xethub-eu.hf.co,
    us.aws.cdn.hf.co, us.gcp.cdn.hf.co, cdn-lfs-us-1.hf.co, cdn-lfs-eu-1.hf.co,
  ]
- job: Claude Code calling its API
  programs: [claude, claude.exe, "**/claude/versions/*"]
  hosts: [api.anthropic.com, claude.ai, claude.com, platform.claude.com]
  next: [api.anthropic.com]
- job: Codex calling its API
  programs: [codex, codex.js, "codex-*"]
  hosts: [api.openai.com, chatgpt.com, auth.openai.com]
- job: Gemini CLI calling its API
  programs: [gemini, gemini.js]
  hosts: [generativelanguage.googleapis.com, cloudcode-pa.googleapis.com, oauth2.googleapis.com]
- job: GitHub Copilot calling its API
  programs: [copilot]
  hosts: [
    api.githubcopilot.com, api.individual.githubcopilot.com, api.business.githubcopilot.com, api.enterprise.githubcopilot.com,
    copilot-proxy.githubusercontent.com, origin-tracker.githubusercontent.com, api.github.com,
  ]
- job: opencode calling a model's API
  programs: [opencode, opencode.exe, .opencode]
  hosts: [opencode.ai, models.dev, api.anthropic.com, api.openai.com, openrouter.ai, generativelanguage.googleapis.com]

# These use whichever registry or mirror they are told to.
- job: npm or its like installing JavaScript packages
  programs: [npm, npx, npm-cli.js, pnpm, yarn]
- job: Go fetching modules
  programs: [go]
- job: apt fetching packages
  programs: [apt, apt-get, "/usr/lib/apt/methods/*"]
- job: conda installing packages
  programs: [conda, mamba, micromamba, pixi]
