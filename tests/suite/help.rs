//! `--help`, completions, and the manual's lists of commands, flags and settings.

use dredge_common::settings::Settings;
use std::process::Command;

fn stdout(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_dredge")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The lines under a heading, up to the next blank one.
fn section<'a>(help: &'a str, heading: &'a str) -> impl Iterator<Item = &'a str> {
    help.lines().skip_while(move |line| !line.starts_with(heading)).skip(1).take_while(|line| !line.is_empty())
}

/// Each command's words after `dredge`, and its help.
fn helps(words: Vec<String>) -> Vec<(String, String)> {
    let help = stdout(&words.iter().map(String::as_str).chain(["-h"]).collect::<Vec<_>>());
    let names = section(&help, "Commands:").filter_map(|line| line.split_whitespace().next());
    let inner = names.filter(|name| *name != "help").flat_map(|name| helps([&words[..], &[name.into()]].concat()));
    inner.chain([(words.join(" "), help.clone())]).collect()
}

fn flags(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_lowercase() && c != '-').filter(|word| word.starts_with("--") && word.len() > 2)
}

fn declared_flags(help: &str) -> Vec<&str> {
    help.lines().filter(|line| line.trim_start().starts_with('-')).filter_map(|line| flags(line).next()).collect()
}

#[test]
fn every_help_has_examples_that_use_real_flags() {
    let helps = helps(Vec::new());
    assert!(helps.iter().any(|(words, _)| words == "jobs cancel"));
    for (words, help) in &helps {
        let examples: Vec<&str> = section(help, "Example").map(str::trim).collect();
        let is_own = |example: &&str| example.starts_with(&format!("dredge {words}"));
        assert!(examples.iter().any(is_own), "`dredge {words}` has no example; add one to src/help.rs");
        for example in examples.into_iter().filter(|example| example.starts_with("dredge ")) {
            let shown = helps.iter().filter(|(words, _)| example.starts_with(&format!("dredge {words}")));
            let known = declared_flags(&shown.max_by_key(|(words, _)| words.len()).unwrap().1);
            flags(example).for_each(|flag| assert!(known.contains(&flag), "{example}: there is no {flag}"));
        }
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |words: &str, last: &str, before: &str| {
        let call = format!("COMP_WORDS=({words} {last}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))");
        let script = format!("{call}; _dredge dredge {last} {before}; echo ${{COMPREPLY[@]}}");
        let source = format!("source <(\"$0\" completions bash); {script}");
        let output = Command::new("bash").args(["-c", &source, env!("CARGO_BIN_EXE_dredge")]).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(complete("dredge", "opt", "dredge"), "optimize\n");
    assert_eq!(complete("dredge optimize t", "--zo", "t"), "--zorder-by\n");
    for shell in ["zsh", "fish"] {
        assert!(stdout(&["completions", shell]).contains("zorder-by"));
    }
}

#[test]
fn the_manual_lists_every_command_and_flag() {
    let page = include_str!("../../docs/commands.md");
    let listed: Vec<&str> = flags(page).chain(["--help", "--version"]).collect();
    for (words, help) in helps(Vec::new()) {
        assert!(page.contains(&format!("dredge {words}")), "docs/commands.md lacks `dredge {words}`");
        let lacking: Vec<&str> = declared_flags(&help).into_iter().filter(|flag| !listed.contains(flag)).collect();
        assert!(lacking.is_empty(), "docs/commands.md lacks {lacking:?} of `dredge {words}`");
    }
}

#[test]
fn the_manual_lists_every_setting_and_no_other() {
    let page = include_str!("../../docs/settings.md");
    let mut listed: Vec<&str> = page.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
    listed.retain(|name| name.contains('.'));
    let mut known: Vec<&str> = Settings::default().all().map(|(name, _)| name).collect();
    listed.sort_unstable();
    known.sort_unstable();
    assert_eq!(listed, known, "docs/settings.md, and the settings that exist");
}
