package apiconst

// MaxDeletionQueries is the most ids in one call of FindDeletedSandboxes.
const MaxDeletionQueries = 1000
