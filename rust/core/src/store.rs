use crate::Result;

/// The key-value store through which ranks find each other. No call waits for another rank.
pub trait Store: Send + Sync {
    /// Gives `key` a value.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value of `key`, or `None` while nobody has set it. It must not wait for a key that
    /// another rank removes meanwhile.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Forgets `key`.
    fn remove(&self, key: &str) -> Result<()>;
}
