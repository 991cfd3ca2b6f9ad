//! Every rules file that the manual shows loads, and its recipes are the tested ones.

use std::path::Path;
use std::process::Command;

#[test]
fn every_rules_snippet_loads() {
    // `scripts/check-upgrade` names the last release's.
    let own = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let root = std::env::var_os("DRIPGATE_MANUAL").map_or_else(own, Into::into);
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|page| page.is_file()).chain([root.join("README.md")]);
    let (folder, certificates) = (tempfile::tempdir().unwrap(), testkit::Certificates::generate());
    std::fs::copy(certificates.ca_file(), folder.path().join("internal-ca.pem")).unwrap();
    let rules = folder.path().join("limits.toml");

    let mut snippets = 0;
    for page in pages {
        let text = std::fs::read_to_string(&page).unwrap();
        let blocks = text.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next());
        for snippet in blocks.filter(|block| !block.starts_with("[dependencies]")) {
            std::fs::write(&rules, snippet).unwrap();
            let mut check = Command::new(env!("CARGO_BIN_EXE_dripgate"));
            let output = check.args(["check", "--strict"]).arg(&rules).output().unwrap();
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{}:\n{snippet}\n{errors}", page.display());
            snippets += 1;
        }
    }
    assert!(snippets > 5, "the manual was not found");
}

#[test]
fn the_recipes_are_shown_as_they_are_tested() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let read = |path| std::fs::read_to_string(root.join(path)).unwrap();
    let page = read("docs/other-languages.md");
    for path in ["examples/java/DripgateFilter.java", "examples/python/dripgate_middleware.py"] {
        assert!(page.contains(&read(path)), "copy {path} into docs/other-languages.md");
    }
}
