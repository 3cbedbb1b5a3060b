package e2e

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

const confinedShell = "openshell run -- bash -eo pipefail {0}"

// A githubJob runs steps as GitHub's runner does, as a user with sudo.
type githubJob struct {
	*lab
	temp, actions string
	// variables and path are what earlier steps have added.
	variables []string
	path      string
	steps     int
}

type githubStep struct {
	outcome
	output, summary string
}

func newGitHubJob(t *testing.T) *githubJob {
	l := newBareLab(t).as(alice)
	j := &githubJob{lab: l, temp: l.userHome + "/work/_temp", actions: l.userHome + "/work/_actions", path: searchPath()}
	check(os.MkdirAll(j.temp+"/_runner_file_commands", 0o755))
	check(os.Mkdir(j.actions, 0o755))
	setUp("cp", "-r", "../action", "../action.yml", j.actions)
	check(os.WriteFile(l.userHome+"/.credentials", []byte("SECRET"), 0o600))
	setUp("chown", "-R", "alice", l.userHome, l.directory)
	l.exec("/usr/bin/git", "init", "-q").succeeds()
	return j
}

// step runs a script with a shell line, whose words the runner splits and does not expand.
func (j *githubJob) step(shell, script string, env ...string) githubStep {
	j.Helper()
	j.steps++
	newFile := func(name, content string) string {
		path := fmt.Sprint(j.temp, "/", name, j.steps)
		check(os.WriteFile(path, []byte(content), 0o644))
		check(os.Chown(path, alice, alice))
		return path
	}
	files := map[string]string{}
	env = append(env, "CI=true", "GITHUB_ACTIONS=true", "GITHUB_RUN_ID=7", "RUNNER_TEMP="+j.temp, "PATH="+j.path, fmt.Sprint("GITHUB_ACTION=__run_", j.steps))
	for _, variable := range []string{"GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY", "GITHUB_ENV", "GITHUB_PATH"} {
		files[variable] = newFile("_runner_file_commands/"+variable, "")
		env = append(env, variable+"="+files[variable])
	}
	words := strings.Fields(strings.Replace(shell, "{0}", newFile("script", script), 1))
	result := j.with(j.variables...).with(env...).exec("/usr/bin/env", words...)
	read := func(variable string) string { return string(must(os.ReadFile(files[variable]))) }
	j.variables = append(j.variables, strings.Fields(read("GITHUB_ENV"))...)
	for _, folder := range strings.Fields(read("GITHUB_PATH")) {
		j.path = folder + ":" + j.path
	}
	return githubStep{result, read("GITHUB_OUTPUT"), read("GITHUB_STEP_SUMMARY")}
}

// use runs the first step of a composite action. The only other step, in the one that uploads, is GitHub's own action.
func (j *githubJob) use(folder string, with map[string]string) githubStep {
	j.Helper()
	var action struct {
		Inputs map[string]struct{ Default string }
		Runs   struct {
			Steps []struct {
				Run string
				Env map[string]string
			}
		}
	}
	folder = filepath.Join(j.actions, folder)
	check(yaml.Unmarshal(must(os.ReadFile(folder+"/action.yml")), &action))
	inputs := map[string]string{}
	for name, input := range action.Inputs {
		inputs[name] = input.Default
	}
	maps.Copy(inputs, with)
	first, env := action.Runs.Steps[0], []string{"GITHUB_ACTION_PATH=" + folder}
	for name, value := range first.Env {
		env = append(env, name+"="+inputs[strings.TrimPrefix(strings.Trim(value, "${} "), "inputs.")])
	}
	return j.step("bash --noprofile --norc -eo pipefail {0}", first.Run, env...)
}

func (j *githubJob) start(with ...string) githubStep {
	j.Helper()
	inputs := map[string]string{"binary": program}
	for pair := range slices.Chunk(with, 2) {
		inputs[pair[0]] = pair[1]
	}
	return j.use(".", inputs)
}

func (s githubStep) summarizes(parts ...string) githubStep {
	s.Helper()
	for _, part := range parts {
		s.expect(strings.Contains(s.summary, part), fmt.Sprintf("%q in the summary:\n%.2000s", part, s.summary))
	}
	return s
}

func TestTheActionConfinesEveryStep(t *testing.T) {
	j := newGitHubJob(t)
	cache := j.userHome + "/cache"
	committed := policyText(allow("host: api.example.com, port: 443", curl))
	j.file("openshell.yaml", committed+"\nfiles: {write: [~/cache]}\n")
	j.start().succeeds()

	first := j.step(confinedShell, `curl -sS https://api.example.com/; cat ~/.credentials; echo kept >~/cache/a; echo private >~/notes
		echo answer=42 >>"$GITHUB_OUTPUT"; echo 'Built <!--' >>"$GITHUB_STEP_SUMMARY"; mv openshell.yaml old; echo 'version: 1' >openshell.yaml`)
	first.summarizes("## Step `__run_2`", "0 denials").succeeds().prints("ok").omits("SECRET")
	j.expect(first.output == "answer=42\n" && strings.HasSuffix(first.summary, "Built <!--\n"), "the output is %q, and the summary %q", first.output, first.summary)
	j.exec("/usr/bin/cat", cache+"/a").gives("kept\n")
	j.step(confinedShell, "curl -sS https://api.example.com/; cat ~/notes").succeeds().prints("ok", "private")

	const fetchOther = "curl -sS https://other.example.com/ || true"
	denied := j.step(confinedShell, fetchOther+`; head -c 2M /dev/zero >>"$GITHUB_STEP_SUMMARY"`)
	denied.summarizes("## Step `__run_4`", "| `other.example.com:443` | `/usr/bin/curl` |", "#### Rules to add").exits(3)
	j.unreached("other.example.com")
	j.expect(len(denied.summary) == 1<<20, "the summary has %d bytes", len(denied.summary))
	_, lines, _ := strings.Cut(denied.summary, "```yaml\n")
	lines, _, _ = strings.Cut(lines, "```")
	j.call("run", "--locked", "--policy", j.file("more.yaml", "version: 1\n"+lines), "--", bash, "-c", fetchOther).prints("ok")
}

func TestAStepSteersLaterOnesOnlyIfItMay(t *testing.T) {
	j := newGitHubJob(t)
	j.file("openshell.yaml", "version: 1\n")
	j.start().succeeds()
	const steer = `echo BASH_ENV=planted >>"$GITHUB_ENV" || true; echo /planted >>"$GITHUB_PATH" || true`
	refused := j.step(confinedShell, steer).summarizes("--write $GITHUB_ENV", "--write $GITHUB_PATH")
	refused.exits(3).says("GITHUB_ENV steers the later steps").omits("private copy")
	j.expect(!strings.Contains(refused.summary, "Lines to add"), "the summary offers a path of one step:\n%s", refused.summary)
	j.step(confinedShell, `echo "$BASH_ENV $PATH"`).succeeds().omits("planted")

	opened := j.step("openshell run --write $GITHUB_ENV -- bash {0}", `echo COLOUR=blue >>"$GITHUB_ENV"`)
	opened.summarizes("the command wrote to GITHUB_ENV").succeeds().says("wrote to GITHUB_ENV")
	j.step(confinedShell, "echo $COLOUR").gives("blue\n")
}

// A lasting runner often works outside the home folder, and its job may list its files.
func TestTheRunnersFilesWorkWhereNoPrivateCopyIs(t *testing.T) {
	for _, listed := range []string{"", "filesystem_policy: {include_workdir: true, read_only: [/usr, /lib, /etc, /var/lib], read_write: [/dev/null]}\n"} {
		j := newGitHubJob(t)
		j.temp = j.outsideFolder() + "/_work/_temp"
		check(os.MkdirAll(j.temp+"/_runner_file_commands", 0o755))
		setUp("chown", "-R", "alice", j.temp)
		j.file("openshell.yaml", "version: 1\n"+listed)
		j.start().succeeds()
		step := j.step(confinedShell, `echo a=1 >>"$GITHUB_OUTPUT"; echo Built >>"$GITHUB_STEP_SUMMARY"; echo A=planted >>"$GITHUB_ENV" || true`)
		step.summarizes("Built", "--write $GITHUB_ENV").exits(3)
		j.expect(step.output == "a=1\n" && !slices.Contains(j.variables, "A=planted"), "the output is %q, and later steps get %q", step.output, j.variables)
	}
}

func TestTheActionLearnsAPolicyThatThenHolds(t *testing.T) {
	j := newGitHubJob(t)
	j.start("mode", "learn").succeeds().prints("::warning::")
	const script = `curl -sS https://api.example.com/; echo a=1 >>"$GITHUB_OUTPUT"`
	learning := j.step(confinedShell, script).summarizes("not confined", "#### Learned")
	learning.succeeds().prints("ok")
	j.expect(learning.output == "a=1\n", "the output is %q", learning.output)
	j.use("action/upload", nil).succeeds()
	learnt := string(must(os.ReadFile(j.temp + "/openshell/learnt/openshell.yaml")))
	j.expect(!strings.Contains(learnt, "GITHUB"), "the policy has a path of one step:\n%s", learnt)

	next := newGitHubJob(t)
	next.file("openshell.yaml", learnt)
	next.start().succeeds()
	next.step(confinedShell, script).succeeds().prints("ok")
	next.step(confinedShell, "curl -sS https://other.example.com/").fails()
}

func TestTheActionFailsIfItCannotConfine(t *testing.T) {
	j := newGitHubJob(t)
	j.start().fails().prints("::error::", "the policy file is missing")
	j.file("openshell.yaml", "version: 1\nnetwork_polices: {}\n")
	j.start("mode", "audit").fails().prints("enforce or learn")
	j.start("binary", "/usr/bin/false").fails().prints("the daemon did not start")
	j.start().fails().prints("the policy has errors")
	j.expect(len(j.variables) == 0 && j.path == searchPath(), "later steps get %q and %s", j.variables, j.path)
}
