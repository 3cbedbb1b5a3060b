// Package e2e tests the built program with real clients, in network namespaces
// that have no route out. It is not part of the module's Go API.
package e2e
