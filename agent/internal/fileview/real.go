package fileview

// Real returns where a run's writes reach the host before any share or filesystem_policy, and what is read-only inside that.
func (v *View) Real() (writablePaths, readOnly []string) {
	for _, a := range v.layout {
		switch a.kind {
		case writable:
			writablePaths = append(writablePaths, a.path)
		case guarded:
			readOnly = append(readOnly, a.path)
		}
	}
	return writablePaths, readOnly
}
