//! JUnit XML.

use gradzoo_verdicts::Report;
use roxmltree::{Document, Node};

use super::samples::{MARKUP_AS_TEXT, every_status, saved, with_markup};

fn element<'a>(xml: &'a Document<'_>, name: &str) -> Node<'a, 'a> {
    xml.descendants().find(|node| node.has_tag_name(name)).unwrap()
}

#[test]
fn only_a_pass_is_an_empty_case() {
    let text = saved(&every_status(), Report::save_junit);
    let xml = Document::parse(&text).unwrap();
    let cases = xml.descendants().filter(|node| node.has_tag_name("testcase"));
    let outcomes =
        Vec::from_iter(cases.map(|case| case.first_element_child().map(|node| node.tag_name().name())));
    assert_eq!(outcomes, [None, Some("failure"), Some("skipped"), Some("error")]);
    assert!(element(&xml, "failure").text().unwrap().contains("16..32 of 48 on axis 1"));
}

#[test]
fn an_inconclusive_cell_is_counted_as_an_error() {
    let text = saved(&every_status(), Report::save_junit);
    let xml = Document::parse(&text).unwrap();
    for total in ["testsuites", "testsuite"] {
        let counts =
            ["tests", "failures", "errors"].map(|name| element(&xml, total).attribute(name).unwrap());
        assert_eq!(counts, ["4", "1", "1"]);
    }
    assert_eq!(element(&xml, "error").attribute("type"), Some("inconclusive"));
    assert_eq!(element(&xml, "error").attribute("message"), Some("it needs 9 GB of memory"));
}

#[test]
fn names_stay_text() {
    let text = saved(&with_markup(), Report::save_junit);
    let xml = Document::parse(&text).unwrap();
    assert_eq!(element(&xml, "testsuite").attribute("name"), Some(MARKUP_AS_TEXT));
    assert!(element(&xml, "failure").text().unwrap().contains(MARKUP_AS_TEXT));
    assert!(element(&xml, "error").attribute("message").unwrap().ends_with(MARKUP_AS_TEXT));
}
