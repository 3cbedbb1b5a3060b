// Package version names this build. It is not part of the module's Go API.
package version

import "runtime/debug"

// String returns the module version that the Go tool recorded, or "devel".
func String() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
