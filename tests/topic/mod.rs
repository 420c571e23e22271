//! The topic trie against a matcher that is too simple to be wrong, on seeded random bindings.

use std::{collections::BTreeSet, sync::mpsc, thread, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use shardmq::internals::{amqp::ShortStr, routing::TopicTrie};

/// Few words make wildcards overlap. Many make a node outgrow its small map, and include near-wildcards.
const VOCABULARIES: [&[&str]; 2] = [&["a", "b", "*", "#"], &["a", "b", "c", "d", "ab", "", "*", "#", "#", "a*", "##"]];

#[test]
fn trie_agrees_with_the_naive_matcher_through_binds_and_unbinds() {
    for_seeds(|rng, vocabulary| {
        let mut exchange = Exchange::default();
        for _ in 0..150 {
            exchange.change(rng, vocabulary);
            exchange.assert_agrees(&random_key(rng, vocabulary));
        }
        while !exchange.bindings.is_empty() {
            exchange.unbind(rng.random_range(0..exchange.bindings.len()));
            exchange.assert_agrees(&random_key(rng, vocabulary));
        }
    });
}

#[test]
fn snapshots_are_untouched_by_later_changes() {
    for_seeds(|rng, vocabulary| {
        let (mut exchange, mut snapshots) = (Exchange::default(), Vec::new());
        for _ in 0..10 {
            (0..15).for_each(|_| exchange.change(rng, vocabulary));
            snapshots.push(exchange.clone());
        }
        for snapshot in &snapshots {
            (0..15).for_each(|_| snapshot.assert_agrees(&random_key(rng, vocabulary)));
        }
    });
}

#[test]
fn one_pattern_holds_hundreds_of_targets() {
    let (mut exchange, mut rng) = (Exchange::default(), StdRng::seed_from_u64(0));
    (0..300).for_each(|target| exchange.bind("a.*".into(), target));
    let full = exchange.clone();
    while !exchange.bindings.is_empty() {
        exchange.unbind(rng.random_range(0..exchange.bindings.len()));
        exchange.assert_agrees("a.b");
    }
    full.assert_agrees("a.b");
}

#[test]
fn empty_key_has_no_words_and_dots_part_empty_ones() {
    for (pattern, key, matches) in [
        ("", "", true),
        ("#", "", true),
        ("*", "", false),
        ("*", ".", false),
        ("*.*", ".", true),
        ("a.*.b", "a..b", true),
        ("a.b", "a..b", false),
        ("a", "a.", false),
    ] {
        let mut exchange = Exchange::default();
        exchange.bind(pattern.into(), 0);
        assert_eq!(exchange.route(key) == [0], matches, "{pattern:?} against {key:?}");
    }
}

/// Backtracking would try about 10^34 ways to place 60 words among 120.
#[test]
fn many_hashes_do_not_take_exponential_time() {
    let (report, routed) = mpsc::channel();
    thread::spawn(move || {
        let mut exchange = Exchange::default();
        exchange.bind("#.a.".repeat(60) + "#.b", 1);
        exchange.bind("#.*.".repeat(60) + "#.b", 2);
        exchange.bind("#.".repeat(120) + "b", 3);
        report.send(["b", "c"].map(|last| exchange.route(&("a.".repeat(120) + last))))
    });
    assert_eq!(routed.recv_timeout(Duration::from_secs(60)), Ok([vec![1, 2, 3], vec![]]));
}

/// A trie, and the plain list of what is bound in it.
#[derive(Clone, Default)]
struct Exchange {
    trie: TopicTrie<u32>,
    bindings: Vec<(String, u32)>,
}

impl Exchange {
    fn bind(&mut self, pattern: String, target: u32) {
        self.trie.bind(short(&pattern), &target);
        self.bindings.push((pattern, target));
    }

    fn unbind(&mut self, index: usize) {
        let (pattern, target) = self.bindings.swap_remove(index);
        self.trie.unbind(short(&pattern), &target);
    }

    fn change(&mut self, rng: &mut StdRng, vocabulary: &[&str]) {
        match rng.random_range(0..10) {
            0..3 if !self.bindings.is_empty() => self.unbind(rng.random_range(0..self.bindings.len())),
            // Unbinding what was never bound must change nothing.
            3 => self.trie.unbind(short(&random_key(rng, vocabulary)), &u32::MAX),
            _ => self.bind(random_key(rng, vocabulary), rng.random_range(0..8)),
        }
    }

    /// A target appears once for each of its patterns that matches.
    fn route(&self, key: &str) -> Vec<u32> {
        let mut found = Vec::new();
        self.trie.route(short(key), &mut |targets| found.extend(targets.iter()));
        found.sort_unstable();
        found
    }

    fn assert_agrees(&self, key: &str) {
        let matching = self.bindings.iter().filter(|(pattern, _)| naive_match(&words(pattern), &words(key)));
        let distinct: BTreeSet<_> = matching.map(|(pattern, target)| (*target, pattern)).collect();
        let expected: Vec<_> = distinct.into_iter().map(|(target, _)| target).collect();
        assert_eq!(self.route(key), expected, "{key:?} against {:?}", self.bindings);
    }
}

fn naive_match(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| naive_match(rest, &key[skipped..])),
        ([wanted, pattern @ ..], [word, key @ ..]) => (*wanted == "*" || wanted == word) && naive_match(pattern, key),
        _ => pattern.is_empty() && key.is_empty(),
    }
}

fn words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

/// Serves as a pattern too. In a routing key, `*` and `#` are ordinary words.
fn random_key(rng: &mut StdRng, vocabulary: &[&str]) -> String {
    (0..rng.random_range(0..7)).map(|_| *vocabulary.choose(rng).unwrap()).collect::<Vec<_>>().join(".")
}

fn short(text: &str) -> ShortStr<'_> {
    ShortStr::new(text.as_bytes()).expect("at most 255 bytes")
}

fn for_seeds(case: impl Fn(&mut StdRng, &[&str])) {
    for (seed, vocabulary) in (0..40).zip(VOCABULARIES.iter().cycle()) {
        eprintln!("with seed {seed}");
        case(&mut StdRng::seed_from_u64(seed), vocabulary);
    }
}
