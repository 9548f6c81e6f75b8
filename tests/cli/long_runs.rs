//! A long run, of which `diagnose` mostly reads only the latest steps.

use serde_json::json;

use crate::lottery::project;

/// One finds something only if it is not shown the first step, and the other only in the whole run.
const RULES: [(&str, &str); 2] = [
    ("recent.sql", "select 'Recent.' as summary from rollouts where split = 'train' having min(step) > 1"),
    ("whole.sql", "select 'Whole.' as summary, max(step) as step from metrics having min(step) <= 1"),
];

#[test]
#[ignore = "takes a minute"]
fn the_whole_run_is_read_when_its_latest_steps_show_something_new_and_at_its_end() {
    let folder = project();
    RULES.iter().for_each(|(name, sql)| folder.write(name, sql));
    folder.edit("p.toml", |text| {
        text.replace("every = 2", "every = 100") + "diagnose.rules = ['recent.sql', 'whole.sql']"
    });
    folder.ok("run p.toml --steps 50 --set diagnose.every=100");
    folder.ok("run p.toml --steps 60 --set diagnose.every=3");
    // The third screening, at step 59, finds what two diagnoses have not borne out.
    let found = "select rule, found_at_step from findings where rule in ('recent', 'whole') order by found_at_step";
    assert_eq!(folder.rows(found), json!([["whole", 50], ["whole", 53], ["whole", 56], ["whole", 60]]));
    let steps_by_metric = "select distinct count(*) from metrics where name like 'rollout/stop_reason/%' or name = 'rollout/success_rate' group by name";
    assert_eq!(folder.number(&format!("select max(c) from ({steps_by_metric}) as counts(c)")), 60.0);
    folder.assert_no_key_repeats();
}
