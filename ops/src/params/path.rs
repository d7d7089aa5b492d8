//! The name of the place that a walk through a module has reached.

/// The `NAME` of a reparameterization whose parameters are named beside the weight and not below it:
/// `to_q.lora_A.weight`, where Burn's own path is `to_q.weight.gradzoo.lora_A.weight`.
pub const BESIDE_WEIGHT: &str = "gradzoo";

const REPARAMETERIZATION: &str = "Reparameterization";

/// Follows the `enter_module` and `exit_module` calls of a visitor or a mapper.
#[derive(Debug, Default)]
pub struct ModulePath {
    /// Each field's name, and the kind of its container, laid end to end.
    text: String,
    /// Where each of these begins in `text`.
    starts: Vec<(usize, usize)>,
}

impl ModulePath {
    /// Steps into the field `name` of a `container`.
    pub fn enter(&mut self, name: &str, container: &str) {
        self.starts.push((self.text.len(), self.text.len() + name.len()));
        self.text.push_str(name);
        self.text.push_str(container);
    }

    /// Steps out again.
    pub fn exit(&mut self) {
        if let Some((start, _)) = self.starts.pop() {
            self.text.truncate(start);
        }
    }

    /// The dotted name of the current place.
    pub fn name(&self) -> String {
        let (mut name, mut last) = (String::with_capacity(self.text.len()), 0);
        for step in self.steps() {
            match step {
                (BESIDE_WEIGHT, REPARAMETERIZATION) => name.truncate(last),
                (field, _) => {
                    last = name.len();
                    name.push_str(field);
                    name.push('.');
                }
            }
        }
        name.pop();
        name
    }

    pub(super) fn owner(&self) -> &str {
        let container = self.steps().last().map_or("", |(_, container)| container);
        container.strip_prefix("Struct:").unwrap_or(container)
    }

    pub(super) fn reparameterized_weight(&self) -> Option<String> {
        let depth = self.steps().position(|(_, container)| container == REPARAMETERIZATION)?;
        Some(self.steps().take(depth).map(|(name, _)| name).collect::<Vec<_>>().join("."))
    }

    fn steps(&self) -> impl Iterator<Item = (&str, &str)> {
        let ends = self.starts.iter().skip(1).map(|&(start, _)| start).chain([self.text.len()]);
        self.starts
            .iter()
            .zip(ends)
            .map(|(&(start, middle), end)| (&self.text[start..middle], &self.text[middle..end]))
    }
}

/// The two methods by which a visitor or a mapper keeps its field `path` up to date.
macro_rules! follow_path {
    () => {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.path.enter(name, container);
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.path.exit();
        }
    };
}
pub(super) use follow_path;
