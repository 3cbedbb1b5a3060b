package workload

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/cgroup"
)

// FileRefused reports a failed call as a denial, if it was the run's view that made it fail.
func (e events) FileRefused(failed bpf.FileRefusal) {
	r := e.env.runs.inCgroup(failed.Run)
	if r == nil || r.files == nil {
		return
	}
	if failed.Lost { // most such calls would have failed on the host too, so they are not counted as denials
		r.sandbox.reports.Dropped(report.DroppedDetail, failed.Count)
		return
	}
	if failed.OfNamespace {
		r.reportNamespace(failed.Subject, int64(failed.Count))
		return
	}
	refusal := r.files.view.Explain(fileview.Failure{Path: failed.Path, Use: failed.Use, InFolder: failed.InFolder, Errno: failed.Errno})
	if refusal == nil {
		return
	}
	if _, isShared := r.files.everShared.Load(refusal.Path); refusal.Use == access.Reach && isShared && r.isGrantedNow(refusal.File) {
		return // its server is down
	}
	if failed.IsInner && refusal.Use == access.Write {
		if refusal.IsProposable && (!r.files.view.Opens(refusal.File) || r.isGrantedNow(refusal.File)) {
			return // only the inner sandbox has refused it
		}
		refusal.IsQuiet = true // the inner sandbox may have refused it as well
	}
	r.reportFile(failed.Subject, *refusal, int64(failed.Count))
}

func (r *run) isGrantedNow(file access.File) bool {
	grants, _ := r.files.grants(rulesOf(r.policy.Snapshot(), r.setup.GetMode()))
	return isGranted(grants, file)
}

// stubOpened reports a process that waits to open a hidden file.
func (s *shared) stubOpened(pid int, path string) {
	group, err := s.layout.hierarchy.Of(pid)
	if err != nil {
		return
	}
	r := s.runs.find(filepath.Base(string(group)))
	if r == nil || r.files == nil {
		return
	}
	if refusal := r.files.view.OpenedStub(path); refusal != nil {
		r.reportFile(r.subjectOf(pid, group), *refusal, 1)
	}
}

// subjectOf names a process that is waiting, and its ancestors in its cgroup.
func (r *run) subjectOf(pid int, run cgroup.Group) access.Subject {
	const maxAncestors = 16
	chain := []bpf.Process{r.processOf(pid)}
	for range maxAncestors {
		process, err := procfs.NewProc(pid)
		if err != nil {
			break
		}
		stat, err := process.Stat()
		if err != nil {
			break
		}
		pid = stat.PPID
		if group, err := r.env.layout.hierarchy.Of(pid); err != nil || group != run {
			break
		}
		chain = append(chain, r.processOf(pid))
	}
	return bpf.SubjectOf(chain)
}

// programOf returns the path of a process's executable as the process sees it, or "" if it has none.
func programOf(pid int) string {
	path, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	if err != nil || strings.HasSuffix(path, " (deleted)") {
		return ""
	}
	root, _ := os.Readlink(fmt.Sprintf("/proc/%d/root", pid))
	return filepath.Join("/", strings.TrimPrefix(path, root))
}

func (r *run) reportFile(subject access.Subject, refusal fileview.Refusal, count int64) {
	d := access.Denial{
		Subject: subject, Access: access.Access{File: refusal.File, Stage: access.Files},
		Count: count, Outcome: access.Denied, Reason: refusal.Reason, Proposable: refusal.IsProposable,
	}
	switch {
	case r.policy.Snapshot().RejectsFile(refusal.File):
		d.Outcome = access.Rejected
	case refusal.IsQuiet:
		d.Outcome = access.Hidden
	}
	r.reports.Report(d)
}
