use std::collections::{BTreeMap, VecDeque};

use super::*;

#[test]
fn names_come_and_go_and_snapshots_stay() {
    let names: Vec<_> =
        (0..5000).map(|n| Name::from(format!("{n:0width$}", width = n % 40).as_bytes())).collect();
    let (first, second) = (Slot::new(0, 0), Slot::new(1, 0));
    let mut map = NameMap::default();
    assert!(names.iter().all(|name| map.join(name, first)));
    let snapshot = map.clone();
    assert!(names.iter().all(|name| !map.join(name, second)));
    assert!(names.iter().all(|name| map.leave(name, first) == Remaining::Others));
    assert!(names.iter().all(|name| map.leave(name, second) == Remaining::Nobody));
    assert!(map.is_empty() && matches!(map.root, Node::Empty));

    assert!(names.iter().all(|name| snapshot.get(name).unwrap().is_same(&Subscribers::One(first))));
    let mut listed = 0;
    let Ok(()) = snapshot.try_for_each::<std::convert::Infallible>(&mut |_, _| {
        listed += 1;
        Ok(())
    });
    assert_eq!((listed, snapshot.len()), (5000, 5000));
}

/// The subscribers that each name has, from slot 0 up.
type Model = BTreeMap<Name, usize>;

fn assert_holds(map: &NameMap, model: &Model, names: &[Name]) {
    let mut listed = Model::new();
    let Ok(()) = map.try_for_each::<std::convert::Infallible>(&mut |name, subscribers| {
        assert_eq!(listed.insert(name.clone(), subscribers.count()), None);
        Ok(())
    });
    assert!(listed == *model && map.len() == model.len());
    assert!(names.iter().all(|name| map.get(name).map(Subscribers::count) == model.get(name).copied()));
}

/// The spares, and the entries of the map and of its spares, gone or not.
fn held(node: &Node, spares: &mut usize, visit: &mut impl FnMut(&Entry)) {
    match node {
        Node::Empty => {}
        Node::Bucket(entries, _) => entries.iter().for_each(visit),
        Node::Branch(branch) => {
            let spare = branch.spare.lock().clone();
            *spares += usize::from(spare.is_some());
            let children = branch.children.iter().chain(spare.iter().flat_map(|spare| &spare.children));
            children.for_each(|child| held(child, spares, visit));
        }
    }
}

#[test]
fn a_large_map_agrees_with_a_model_while_snapshots_of_any_age_are_held() {
    let mut random = fastrand::Rng::with_seed(3);
    let names: Vec<_> = (0..16_000).map(|n| Name::from(format!("name.{n}").as_bytes())).collect();
    let (mut map, mut model, mut snapshots) = (NameMap::default(), Model::new(), VecDeque::new());
    let mut spares = 0;
    for joins_in_ten in [10, 10, 10, 10, 5, 5, 5, 5, 2, 8, 2, 8, 0, 0, 0, 0] {
        for step in 0..6000 {
            // A snapshot that lives for one step lets the next change use the spares.
            let _brief = (step % 7 == 0).then(|| map.clone());
            let name = &names[random.usize(..names.len())];
            let count = model.get(name).copied().unwrap_or(0);
            if random.u8(..10) < joins_in_ten && count < 2 {
                assert_eq!(map.join(name, Slot::new(0, count)), count == 0);
                model.insert(name.clone(), count + 1);
            } else if count > 0 {
                assert_eq!(map.leave(name, Slot::new(0, count - 1)) == Remaining::Nobody, count == 1);
                _ = if count == 1 { model.remove(name) } else { model.insert(name.clone(), count - 1) };
            }
        }
        snapshots.push_back((map.clone(), model.clone()));
        snapshots.iter().for_each(|(map, model)| assert_holds(map, model, &names));
        snapshots.drain(..random.usize(..=snapshots.len()));
        held(&map.root, &mut spares, &mut |_| {});
    }
    assert!(spares > 1000, "only {spares} spares were met");
}

#[test]
fn removed_names_linger_only_if_they_are_short_and_no_more_than_those_that_stay() {
    let slot = Slot::new(0, 0);
    let short: Vec<_> = (0..12_000).map(|n| Name::from(n.to_string().as_bytes())).collect();
    let long: Vec<_> = (0..500).map(|n| Name::from(format!("{n:0300}").as_bytes())).collect();
    let mut map = NameMap::default();
    short.iter().chain(&long).for_each(|name| _ = map.join(name, slot));
    for name in &long {
        let _snapshot = map.clone();
        map.leave(name, slot);
    }
    held(&map.root, &mut 0, &mut |entry| assert!(entry.name.len() <= LINGERING_NAME_BYTES_MAX));

    let mut map = NameMap::default();
    short.iter().for_each(|name| _ = map.join(name, slot));
    short[1000..].iter().for_each(|name| _ = map.leave(name, slot));
    let mut entries = 0;
    held(&map.root, &mut 0, &mut |_| entries += 1);
    assert!((1001..=2000).contains(&entries), "{entries} entries are held for 1,000");
}
