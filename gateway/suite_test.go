package gateway

import (
	"path"
	"reflect"
	"runtime"
	"testing"

	"go.uber.org/goleak"

	"github.com/openshell/openshell/internal/pgtest"
)

// suite lists what must hold on both databases. The linter finds a case that is left out.
var suite = []func(*testing.T, *bench){
	repeatsAddUp, countsAreExactAndNeverWrap, upstreamProposalsTakeTheirKeyFromTheRule, loopbackSpellingsAreOneChunk,
	notesFollowParsedAddresses, pendingChunksGatherReasons, lateFlushesChangeOnlyCounters, batchesCountOnce,
	batchesDoNotReachANamesake, badProposalsAreRefusedOneByOne, hostileTextStaysText, aFullRuleStopsGrowing,
	otherOriginsStandAlone,

	statusesToggle, approvalsGrantOnlyTheirOwnAccess, programsShareARule, chunksBelongToOneSandbox, prefixesMustBeUnique,
	decisionsAreAllOrNothing, approveAllSkipsWhatItShould, rejectionSaysWhatStillAllows, clearKeepsDecisions,

	equalPoliciesMakeNoRevision, anExportAsBaseOutlivesARevoke, revisionsKeepTheirPolicies, reportsSetARevisionsStatus,
	staleResourceVersionsAbort, aNewBaseDropsWhatItCovers, anAncestorsGrantCoversOnlyWhatAlwaysRanUnderIt,
	agentsReportWhatLinksCover,

	aMovedNameOpensAFollowUp, aRejectedReasonIsNotRaisedAgain, aRejectedChunkHasFollowUpsOnlyWhereTheNameIsAllowed,
	aReasonThatTheBaseCoversOpensNothing, revokingAChunkRevokesItsFollowUps, revokingAFollowUpNeverWidensAccess,
	aFollowUpKeepsItsParentsRequestRules,

	approvalWaitsForEveryAgent, anApprovedNameIsLookedUp, followUpsWaitForEveryName, nobodyWaitsForAnAbsentAgent, aStreamSendsEachPolicyOnce,
	watchersHearOfEveryChange,

	namesFollowFromPlaces, placesFindTheirSandbox, ownersDoNotShareAPlace, defaultPoliciesAreForNewSandboxes,
	deletingLeavesNothing, socketsAreRememberedUntilForgotten,

	concurrentChangesLoseNothingAndDoubleNothing, concurrentRunsMakeOneSandboxForEachPlace,

	everyCallRefusesABadSandbox, badRequestsChangeNothing,

	timedApprovalsEndWithoutBeingRefused, aRevisionCarriesItsEnds, followUpsEndWithTheirParent, rollbackRestoresBaseAndApprovals,

	anEditStaysAsItWasWritten, badEditsChangeNothing, anApprovalIsBoundToWhatWasLastShown, holdsAddUpAndRunOut,

	inspectionLeavesPastRevisionsAlone, requestsAreCoveredOnlyWhereTheyWouldPass,
	eachOperationIsAProposalOfItsOwn, operationsEndWithTheirConnection,

	findingsKeepTheirSeverity, findingsAreBounded,

	inheritedRulesFollowTheBaseDown, pendingChunksStayWithinTheBase, chosenRulesOutlastTheBase,
	followUpsKeepNoInheritedRules, narrowingNeverWidensAPool,

	aGroupIsOneDecision, aModelAddsOnlyTextAndGroups,

	tokensAreHashedAndEnd, anAgentOpensOnlyItsOwnSandboxes, aHostThatIsCutOffIsNamed, oldRevisionsArePruned, batchesInOneGroupAddUp,

	pendingChunksAreLimited,

	proposalsAreKeyedByKind,

	aFileHasOneProposal, badFileProposalsAreRefused, filesAreApprovedOnlyByID, fileGrantsReachTheAgent, aFolderCoversWritesButNoSecret,
	theBaseCoversNoFile, timedFileGrantsEnd, givenFilesAreRemembered, hidesAndSharesReplaceEachOther, badGivenFilesChangeNothing,
	rollbackRestoresFileGrants, fileGrantsAreLimited, pendingFilesCrowdOutNoHost,

	aCapabilityIsProposedAndApproved, aTimedCapabilityHasItsEnd,

	anApprovalHoldsInAllOfAUsersSandboxes, aRevokeEverywhereWaitsForEveryAgent, aRevokeElsewhereIsNoRefusal,
	approvalsEverywhereEndTogether, rollbackLeavesApprovalsEverywhere, aNewUserBringsTheirOwnApprovals,
	aHideWinsOverAShareEverywhere, aCopyStaysWithinItsBase, remoteUsersAreToldApart,

	theUsersLayerIsLive, aCopiedDefaultPolicyBecomesTheLayer, worktreesShareTheirRepositorysSandbox,

	aPresetIsOneDecision, aPresetEverywhereNeedsNoSecondDecision, aTypedHostGetsAFollowUp, answersAreRemembered,

	pagesStaySmall, pagesSurviveChanges, everyListHasPages, badPageTokensAreRefused,

	reopeningKeepsEverything, aNewerSchemaIsRefused,
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestSQLite(t *testing.T) { runSuite(t, sqliteFile) }

func TestPostgres(t *testing.T) {
	server := pgtest.Start(t)
	runSuite(t, func(t testing.TB) string { return freshDatabase(t, server) })
}

func runSuite(t *testing.T, database func(testing.TB) string) {
	for _, test := range suite {
		name := path.Ext(runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name())[1:]
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, start(t, Config{Database: database(t)}, patient))
		})
	}
}
