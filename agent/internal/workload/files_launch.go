package workload

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/internal/secretfiles"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// ownFolderInRun is the Spec's OwnFolder where /run is the run's own.
const ownFolderInRun = "/run/openshell"

// A fileLaunch decides what a run sees of the files.
type fileLaunch struct {
	*launch
	rules fileRules
	// listed is nil without a filesystem_policy.
	listed *confine.Filesystem
	setup  fileview.Setup
}

// openFiles makes the run's view, and completes the spec with it.
func (l *launch) openFiles(owner privatecopy.Owner, id string, p *sandboxv1.SandboxPolicy, snapshot *enforce.Snapshot) (*runFiles, error) {
	f := &fileLaunch{launch: l, rules: rulesOf(snapshot, l.request.GetMode())}
	f.setup = fileview.Setup{
		RunID: id, Owner: owner, Viewer: l.viewer, Surveyor: l.viewer, Caller: l.caller.View,
		Covered: l.spec.Hidden, OwnFolders: []string{ownFolderInRun, trustFolder}, Sockets: l.spec.Sockets,
	}
	if tmpdir := string(l.request.GetFiles().GetTempDir()); filepath.IsAbs(tmpdir) {
		f.setup.TempDir = filepath.Clean(tmpdir)
	}
	homes := f.homes()
	if err := f.findProject(homes); err != nil {
		return nil, err
	}
	f.chooseMode(p.GetFilesystem())
	for _, written := range slices.Concat(f.rules.base.GetWrite(), f.rules.granted.GetWrite(), l.request.GetFiles().GetGiven().GetWrite()) {
		f.setup.Shared = append(f.setup.Shared, policy.ResolvePath(written, f.setup.Home, f.setup.Project.Root))
	}
	f.setup.Shared = slices.DeleteFunc(f.setup.Shared, func(path string) bool { return path == "" })
	f.chooseLogin()
	if err := f.listSecrets(homes); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	view, err := l.env.views.Open(f.setup)
	if err != nil {
		return nil, status.Errorf(codes.FailedPrecondition, "prepare the run's files: %v", err)
	}
	files, err := f.apply(view)
	if err != nil {
		view.Release()
		view.Close()
		return nil, status.Errorf(codes.FailedPrecondition, "prepare the run's files: %v", err)
	}
	return files, nil
}

// homes returns the command's home folder, which may be "", and then the others whose secrets are hidden.
func (f *fileLaunch) homes() (homes []string) {
	given := string(f.request.GetFiles().GetHome())
	candidates := []string{f.response.GetAccount().GetHome(), given}
	if account, isKnown := findAccount(strconv.Itoa(int(f.spec.User.Uid))); isKnown {
		candidates = append(candidates, account.HomeDir)
	}
	for _, home := range candidates {
		if filepath.IsAbs(home) && !slices.Contains(homes, filepath.Clean(home)) {
			homes = append(homes, filepath.Clean(home))
		}
	}
	if len(homes) > 0 {
		f.setup.Home = homes[0]
	}
	return homes
}

// findProject looks with the caller's rights only if the command's user cannot reach the working directory, and the caller can.
func (f *fileLaunch) findProject(homes []string) error {
	directory := string(f.request.GetDirectory())
	isReachable := false
	if err := f.viewer.As(func() { isReachable = unix.Faccessat(unix.AT_FDCWD, directory, unix.F_OK, unix.AT_EACCESS) == nil }); err != nil {
		return err
	}
	if !isReachable && f.caller.Inherited.EntersAnyFolder {
		f.setup.Surveyor = identity.Viewer{RootOf: f.viewer.RootOf}
	}
	return f.setup.Surveyor.As(func() { f.setup.Project = project.Find(directory, homes...) })
}

// resolveAll returns some of a policy's paths as absolute ones.
func (f *fileLaunch) resolveAll(paths []string) (resolved []string) {
	for _, written := range paths {
		if path := policy.ResolvePath(written, f.setup.Home, f.setup.Project.Root); path != "" {
			resolved = append(resolved, path)
		} else {
			f.warnCaller(fmt.Sprintf("%s in the policy is left out, because this run has no project or no home folder", written))
		}
	}
	return resolved
}

func listsFiles(listed *sandboxv1.FilesystemPolicy) bool {
	return listed.GetIncludeWorkdir() || len(listed.GetReadOnly())+len(listed.GetReadWrite()) > 0
}

func (f *fileLaunch) chooseMode(listed *sandboxv1.FilesystemPolicy) {
	directory := string(f.request.GetDirectory())
	if listsFiles(listed) {
		f.setup.Mode = fileview.Listed
		f.listed = &confine.Filesystem{ReadOnly: f.resolveAll(listed.GetReadOnly()), ReadWrite: f.resolveAll(listed.GetReadWrite())}
		f.listed.AddBaseline()
	}
	switch root := f.setup.Project.Root; {
	case listed.GetIncludeWorkdir() && root == "":
		f.warnCaller(fmt.Sprintf("include_workdir is left out, because %s is too wide to be a project; run from a project's folder, or list this one", directory))
	case listed.GetIncludeWorkdir():
		f.listed.ReadWrite = slices.Concat(f.listed.ReadWrite, []string{root}, f.setup.Project.GitDirs)
	}
	if f.listed != nil {
		granted := slices.Concat(f.rules.base.GetWrite(), f.rules.granted.GetWrite(), f.request.GetFiles().GetGiven().GetWrite())
		f.setup.Writable = slices.Concat(f.listed.ReadWrite, f.resolveAll(granted))
	}
	if f.request.GetFiles().GetHostFiles() {
		f.setup.Mode = fileview.Host
	}
}

func (f *fileLaunch) listSecrets(homes []string) error {
	settings := f.request.GetFiles()
	list, err := secretfiles.Load(settings.GetMoreSecrets())
	if err != nil {
		return err
	}
	getenv := func(name string) string { return string(settings.GetVariables()[name]) }
	f.setup.Secrets = list.Expand(homes, string(f.request.GetDirectory()), getenv)
	for _, path := range settings.GetSecretFiles() {
		if filepath.IsAbs(string(path)) {
			f.setup.Secrets = append(f.setup.Secrets, secretfiles.Secret{Path: filepath.Clean(string(path))})
		}
	}
	for _, path := range f.resolveAll(slices.Concat(f.rules.base.GetHide(), f.rules.granted.GetHide(), settings.GetGiven().GetHide())) {
		f.setup.Secrets = append(f.setup.Secrets, secretfiles.Secret{Path: path})
	}
	const maxSecrets = 5000
	if len(f.setup.Secrets) > maxSecrets {
		return fmt.Errorf("a run can hide at most %d paths; name the folders that hold them", maxSecrets)
	}
	f.setup.Settings = cmp.Or(string(settings.GetSettingsFolder()), filepath.Join(f.setup.Home, ".config", "openshell"))
	if !filepath.IsAbs(f.setup.Settings) {
		f.setup.Settings = ""
	}
	return nil
}

// apply puts a view and its first shares into the spec.
func (f *fileLaunch) apply(view *fileview.View) (*runFiles, error) {
	f.spec.OwnFolder, f.spec.TrustFolder = ownFolderInRun, trustFolder
	if !view.HasOwnRun() {
		f.spec.OwnFolder = f.env.Instance.Runtime
		f.spec.TrustFolder = f.chooseTrustFolder()
	}
	files := newRunFiles(f.env, view, f.caller.UID, filepath.Join(f.spec.OwnFolder, confine.SocketsFolder))
	files.given = grantsOf(f.request.GetFiles().GetGiven())
	if view.Mode == fileview.Host && f.listed == nil {
		files.given, files.isFixed = nil, true
	}
	if rule := f.request.GetFiles().GetPreset().GetRule(); f.rules.approves(rule) {
		files.presetRule = rule
	}
	grants, warnings := files.grants(f.rules)
	view.MakeFolders(grants)
	if view.Mode == fileview.Private && view.Project == "" {
		f.warnOfNoProject(grants)
	}
	if f.listed != nil {
		warnings = append(warnings, f.list(files, grants)...)
		grants, _ = files.grants(f.rules)
	}
	var err error
	if files.shared, err = view.Share(grants, files.socketsFolder); err != nil {
		return nil, err
	}
	files.hasGrants.Store(len(grants) > 0 || files.presetRule != "")
	if err := view.SyncLogin(); err != nil {
		warnings = append(warnings, err.Error())
	}
	if view.ShowsRealLogin() {
		warnings = append(warnings, "the run sees the real tokens in "+f.setup.Login+", because that folder is not in the private copy")
	}
	if f.spec.Nested {
		files.copied = slices.Clone(grants)
	}
	f.response.Warnings = slices.Concat(f.response.Warnings, view.Warnings, warnings, files.shared.Problems)
	f.guarded = guardedFiles{f.setup.Project, f.setup.Surveyor, grants}
	f.spec.Files, f.spec.Filesystem = view.Files(), f.listed
	f.spec.Files.Shares = files.shared.Shares
	f.viewer.Confined, f.viewer.Writable = view.Mode == fileview.Private, view.Changeable()
	if f.listed != nil {
		f.viewer.Confined, f.viewer.Writable = f.features.confinesFiles(), f.listed.ReadWrite
	}
	return files, nil
}

// warnOfNoProject says nothing if a grant shares the working directory all the same.
func (f *fileLaunch) warnOfNoProject(grants []access.File) {
	directory := string(f.request.GetDirectory())
	isShared := slices.ContainsFunc(grants, func(grant access.File) bool { return grant.Use == access.Write && project.Holds(grant.Path, directory) })
	if !isShared {
		f.warnCaller(directory + " cannot be a project, so what the command writes here does not reach the host; run from a project's folder, or use --write PATH")
	}
}

// list adds grants to a filesystem_policy. Landlock's rules cannot change, so the run keeps these for as long as it lasts.
func (f *fileLaunch) list(files *runFiles, grants []access.File) (warnings []string) {
	isWithheld := func(file access.File) bool { return file.Use != access.Reach && files.view.IsWithheld(file) }
	files.given, files.isFixed = slices.DeleteFunc(slices.Clone(grants), func(file access.File) bool { return !isWithheld(file) }), true
	for _, entry := range grantsOf(&sandboxv1.FileRules{Read: f.listed.ReadOnly, Write: f.listed.ReadWrite}) {
		real, err := files.view.RealPath(entry.Path, nil)
		file := access.File{Path: real, Use: entry.Use}
		switch {
		case err != nil || !isWithheld(file) || isGranted(grants, file): // the exec stage tells of an error
		case files.isConfirmed(file):
			files.given = append(files.given, file)
		default:
			warnings = append(warnings, unconfirmed(file))
		}
	}
	for _, grant := range grants {
		switch {
		case grant.Use == access.Write:
			f.listed.ReadWrite = append(f.listed.ReadWrite, grant.Path)
		case grant.Use == access.Read && !slices.ContainsFunc(f.listed.ReadWrite, func(top string) bool { return project.Holds(top, grant.Path) }):
			f.listed.ReadOnly = append(f.listed.ReadOnly, grant.Path)
		}
	}
	return warnings
}
