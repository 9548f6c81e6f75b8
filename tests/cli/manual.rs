//! The examples in the manual.

use std::process::Command;

use crate::crossing::Crossing;
use crate::folder::{assert_says, finish};
use crate::support::{code_blocks, pages, repository};

#[test]
fn every_query_in_the_manual_runs() {
    let crossing = Crossing::quick();
    let mut count = 0;
    crossing.stages("run", "--set name=desk");
    finish(Command::new("cp").arg("-R").arg(repository().join("pipelines")).arg(crossing.path("")), 0);
    for (language, text) in code_blocks() {
        if language == "sql" && !text.starts_with("-- DuckDB") {
            crossing.write("example.sql", text);
            crossing.ok("sql example.sql");
            count += 1;
        } else if language == "sh" {
            // Lineage needs the ids of a longer run, and has its own test.
            let is_query = |line: &&str| {
                line.starts_with("rollbook sql ") && !line.contains("desk/") && !line.contains("--cluster")
            };
            for line in text.lines().filter(is_query) {
                let binary = crossing.command("");
                let mut shell = Command::new("sh");
                shell
                    .envs(binary.get_envs().filter_map(|(name, value)| Some((name, value?))))
                    .current_dir(crossing.path(""));
                finish(shell.args(["-c", &line.replacen("rollbook", "\"$0\"", 1)]).arg(binary.get_program()), 0);
                count += 1;
            }
        }
    }
    assert!(count >= 10, "{count}");
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_its_heading() {
    let anchor = |line: &str| {
        let words = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        Some(words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""))
    };
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let has_heading =
                || std::fs::read_to_string(&target).unwrap().lines().filter_map(anchor).any(|own| own == heading);
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{}: {link}", page.display());
        }
    }
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    assert_says(&Crossing::new().ok("completions bash").0, &["rescore", "--against", "complete -F"]);
}
