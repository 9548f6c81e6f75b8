//! One look at a run: grade its rollouts, mine their behaviours, and run the rules over both.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BadInput, Progress};
use rollbook_journal::{FindingSource, Journal};
use rollbook_query::{Script, Snapshot};
use rollbook_reward::{Reward, ScorerFailed};
use rollbook_store::Store;
use rollbook_store::rows::{BehaviourRow, Severity};

use crate::behaviours::{self, OwnBehaviour};
use crate::finding::Finding;
use crate::graded::graded;
use crate::rules::{check_rules, rules, run_rules};
use crate::settings::DiagnoseSettings;
use crate::stored::store_findings;
use crate::{coverage, judged};

/// The miner needs no grades. Above this many rollouts, it gets their room, and they are computed again for the rules.
const MAX_MINED_BESIDE_GRADES: usize = 250_000;

/// What to ask of a run.
pub struct Inquiry<'a> {
    /// The gates, the skipped rules and the size of a sample.
    pub settings: &'a DiagnoseSettings,
    /// The rules to run.
    pub rules: &'a [Script],
    /// The user's behaviours.
    pub own: &'a [OwnBehaviour],
    /// It reads a sample of the rollouts, where no evaluation has scored them.
    pub judge: Option<&'a Reward>,
}

/// What came of it.
#[derive(Default)]
pub struct Diagnosis {
    /// The gravest is first.
    pub findings: Vec<Finding>,
    /// The most notable is first.
    pub behaviours: Vec<BehaviourRow>,
    /// What was checked and what was not, in a line each.
    pub coverage: Vec<String>,
}

impl Inquiry<'_> {
    /// It writes only the verdicts of judges, so that none is paid for twice.
    pub fn run(&self, journal: &mut Journal, progress: &dyn Progress) -> Result<Diagnosis> {
        let graded = graded(journal, |_| true)?.with_grades()?;
        let mut run = behaviours::run_of(&graded)?;
        // Like a rule that breaks, a behaviour that cannot be measured must stop no training.
        let mut causes = Vec::new();
        for own in self.own {
            match own.mark(&mut run, &graded, journal, self.settings.sample, progress) {
                Err(error) if error.is::<BadInput>() || error.is::<ScorerFailed>() => causes.push(format!("{error:#}")),
                outcome => outcome?,
            }
        }
        let audit = self
            .judge
            .map(|judge| judged::audit(judge, &mut run, journal, self.settings.sample, progress))
            .transpose()?;
        let mut diagnosis = Diagnosis::of(journal, graded, run, self.rules, self.settings)?;
        if let Some(audit) = audit {
            diagnosis.findings.retain(|finding| finding.rule != "unaudited");
            diagnosis.findings.push(audit);
        }
        if !causes.is_empty() {
            let summary = format!("A behaviour of your own could not be measured: {}", causes.join("; "));
            diagnosis.findings.push(Finding::new(
                "own_behaviours",
                Severity::Warning,
                summary,
                "Mend it, or leave it out.",
            ));
        }
        diagnosis.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        Ok(diagnosis)
    }
}

impl Diagnosis {
    /// Diagnoses a run with no pipeline, such as an import. `settings` and `judge` name files from the working folder.
    pub fn of_run(
        store: &Store,
        run: &str,
        settings: &DiagnoseSettings,
        judge: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut journal = Journal::find(store, run)?;
        let rules = rules(settings, Path::new(""))?;
        check_rules(&rules, store)?;
        let own = OwnBehaviour::read_all(settings, Path::new(""))?;
        own.iter().try_for_each(|own| own.check(store))?;
        let judge = judge.map(|choice| judged::read(choice, Path::new(""))).transpose()?;
        judge.iter().try_for_each(|judge| judge.check(store))?;
        let inquiry = Inquiry { settings, rules: &rules, own: &own, judge: judge.as_ref() };
        let diagnosis = journal.despite_losses(|journal| inquiry.run(journal, progress))?;
        // A pipeline's run keeps only what its own rules and gates find.
        if journal.imported().is_some() {
            store_findings(&mut journal, FindingSource::Diagnose, None, 0, &diagnosis, &[])?;
        }
        Ok(diagnosis)
    }

    pub(crate) fn of(
        journal: &Journal,
        mut graded: Snapshot,
        run: rollbook_behaviours::Run,
        rules: &[Script],
        settings: &DiagnoseSettings,
    ) -> Result<Self> {
        let coverage = coverage::lines(&graded, &run, &settings.skip)?;
        let is_large = run.rollouts.len() > MAX_MINED_BESIDE_GRADES;
        if is_large {
            graded = graded.without_grades();
        }
        let mut behaviours = behaviours::mine(journal.store(), &graded, &run)?;
        behaviours.iter_mut().for_each(|row| journal.run().clone_into(&mut row.run_id));
        drop(run);
        if is_large {
            graded = graded.with_grades()?;
        }
        let mut findings = run_rules(&graded.with_rows(&behaviours)?, rules, &settings.gates)?;
        findings.extend(Finding::of_losses(journal));
        Ok(Self { findings, behaviours, coverage })
    }
}

impl Finding {
    /// Diagnoses a run with the shipped rules and `rules`, which are `.sql` files. It needs no pipeline, and so takes imports too.
    pub fn of_run(store: &Store, run: &str, rules: Vec<String>) -> Result<Vec<Self>> {
        let settings = DiagnoseSettings { rules, ..DiagnoseSettings::default() };
        Ok(Diagnosis::of_run(store, run, &settings, None, &Silent)?.findings)
    }

    /// Warns of the files that have been found missing or damaged.
    #[doc(hidden)]
    pub fn of_losses(journal: &Journal) -> Option<Self> {
        let first = journal.losses().next()?;
        let summary = format!(
            "{} of the run's files cannot be read, and the rules left out their steps: {first}.",
            journal.losses().len()
        );
        Some(Self::new(
            "lost_files",
            Severity::Warning,
            summary,
            "`rollbook verify` lists them. Restore them from a backup if you can.",
        ))
    }
}

struct Silent;

impl Progress for Silent {
    fn advance(&self, _: &str, _: u64, _: u64) {}

    fn note(&self, _: &str) {}
}
