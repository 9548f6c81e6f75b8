//! Holds the manual's reference of commands and variables to the code.

use clap::{Arg, Command, CommandFactory};

use crate::args::Args;
use crate::support::repository;
use crate::variables::{VARIABLES, Variable};

const GENERATED_FROM: &str = "## Variables\n";

fn cell(text: impl ToString) -> String {
    text.to_string().replace('|', "\\|")
}

fn row(arg: &Arg) -> String {
    let value = arg.get_value_names().into_iter().flatten().filter(|_| arg.get_action().takes_values());
    let short = arg.get_short().map(|short| format!("-{short},"));
    let words = short.into_iter().chain(arg.get_long().map(|long| format!("--{long}")));
    let usage = Vec::from_iter(words.chain(value.map(ToString::to_string))).join(" ");
    let mut meaning = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let choices = Vec::from_iter(arg.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())));
        if !choices.is_empty() {
            meaning += &format!(". One of {}", choices.join(", "));
        }
        if let Some(default) = arg.get_default_values().first() {
            meaning += &format!(". By default `{}`", default.display());
        }
    }
    format!("| `{}` | {} |\n", cell(usage), cell(meaning))
}

/// The stages all take the flags of `prepare`, so only that lists them.
fn describe(command: &Command, path: &str, stage_rows: &[String]) -> String {
    let mut text = format!("\n### `{path}`\n\n{}.\n", command.get_about().unwrap());
    let mut rows = Vec::from_iter(command.get_arguments().map(row));
    if path != "rollbook prepare" && stage_rows.iter().all(|row| rows.contains(row)) {
        rows.retain(|row| !stage_rows.contains(row));
        text += "It takes the arguments of [`prepare`](#rollbook-prepare).\n";
    }
    if !rows.is_empty() {
        text += &format!("\n| Argument | Meaning |\n|---|---|\n{}", rows.concat());
    }
    let subcommands =
        command.get_subcommands().map(|inner| describe(inner, &format!("{path} {}", inner.get_name()), stage_rows));
    text + &String::from_iter(subcommands)
}

#[test]
fn the_reference_is_that_of_the_code() {
    let root = Args::command();
    let stage_rows = Vec::from_iter(root.find_subcommand("prepare").unwrap().get_arguments().map(row));
    let variables = VARIABLES.iter().map(|Variable { name, meaning }| format!("| `{name}` | {meaning} |\n"));
    let commands = root
        .get_subcommands()
        .map(|command| describe(command, &format!("rollbook {}", command.get_name()), &stage_rows));

    let path = repository().join("docs/commands.md");
    let page = std::fs::read_to_string(&path).unwrap();
    let (prose, _) = page.split_once(GENERATED_FROM).unwrap();
    let wanted = format!(
        "{prose}{GENERATED_FROM}\n| Variable | Meaning |\n|---|---|\n{}\n## Commands\n{}",
        String::from_iter(variables),
        String::from_iter(commands)
    );
    if std::env::var_os("ROLLBOOK_REGENERATE").is_some() {
        std::fs::write(&path, &wanted).unwrap();
    } else {
        assert!(page == wanted, "docs/commands.md is out of date; run the tests with ROLLBOOK_REGENERATE=1");
    }
}

#[test]
fn every_variable_that_the_code_names_is_listed() {
    let mut named = Vec::new();
    let mut paths = Vec::from_iter(
        std::fs::read_dir(repository().join("crates")).unwrap().map(|entry| entry.unwrap().path().join("src")),
    );
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(std::fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|end| end == "rs") && !path.ends_with("reference.rs") {
            let text = std::fs::read_to_string(path).unwrap();
            let is_name = |word: &&str| word.chars().all(|c| c.is_ascii_uppercase() || c == '_');
            let is_ours = |word: &&str| {
                ["ROLLBOOK_", "HF_", "AWS_", "XDG_", "MLFLOW_"].iter().any(|start| word.starts_with(start))
            };
            named.extend(text.split('"').filter(is_name).filter(is_ours).map(str::to_owned));
        }
    }
    assert!(named.len() > 10);
    // Only tests read this one.
    for name in named.iter().filter(|name| *name != "ROLLBOOK_REGENERATE") {
        let covers = |listed: &str| listed.strip_suffix('*').map_or(listed == name, |start| name.starts_with(start));
        assert!(VARIABLES.iter().any(|variable| covers(variable.name)), "{name}");
    }
}
