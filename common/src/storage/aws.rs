//! AWS profiles. `object_store` itself reads variables, web identity, container and instance
//! credentials, but not `~/.aws`.

use crate::{Result, fail};
use chrono::{DateTime, TimeDelta, Utc};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use serde::Deserialize;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The keys of one section of an INI file.
fn section(text: &str, names: &[&str]) -> HashMap<String, String> {
    let mut inside = false;
    let mut keys = HashMap::new();
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        if let Some(header) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
            inside = names.contains(&header.0.trim());
        } else if let Some((key, value)) = line.split_once('=').filter(|_| inside) {
            keys.insert(key.trim().to_lowercase(), value.trim().to_string());
        }
    }
    keys
}

fn profile(name: &str) -> HashMap<String, String> {
    let read = |setting: &str, file: &str| {
        let path = variable(setting).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".aws").join(file)));
        path.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default()
    };
    let mut keys = section(&read("AWS_CONFIG_FILE", "config"), &[name, &format!("profile {name}")]);
    keys.extend(section(&read("AWS_SHARED_CREDENTIALS_FILE", "credentials"), &[name]));
    keys
}

/// Variables come first, then the profile, then the machine's identity.
pub fn builder() -> Result<AmazonS3Builder> {
    let chosen = variable("AWS_PROFILE");
    let name = chosen.as_deref().unwrap_or("default");
    let keys = profile(name);
    let mut builder = AmazonS3Builder::from_env();
    if let Some(region) =
        keys.get("region").filter(|_| variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")).is_none())
    {
        builder = builder.with_region(region);
    }
    let from_variables = variable("AWS_ENDPOINT_URL_S3").or(builder.get_config_value(&AmazonS3ConfigKey::Endpoint));
    if let Some(endpoint) = from_variables.or(keys.get("endpoint_url").cloned()) {
        if endpoint.starts_with("http:") && variable("AWS_ALLOW_HTTP").is_none() {
            builder = builder.with_allow_http(true);
        }
        builder = builder.with_endpoint(endpoint);
    }
    if variable("AWS_ACCESS_KEY_ID").is_some()
        || (chosen.is_none() && variable("AWS_WEB_IDENTITY_TOKEN_FILE").is_some())
    {
        return Ok(builder);
    }
    let run = |command: &[&str]| {
        Arc::new(Process { command: command.iter().map(|word| word.to_string()).collect(), cached: Default::default() })
    };
    Ok(if ["role_arn", "sso_session", "sso_start_url"].iter().any(|key| keys.contains_key(*key)) {
        builder.with_credentials(run(&[
            "aws",
            "configure",
            "export-credentials",
            "--format",
            "process",
            "--profile",
            name,
        ]))
    } else if let Some((id, secret)) = keys.get("aws_access_key_id").zip(keys.get("aws_secret_access_key")) {
        let builder = builder.with_access_key_id(id).with_secret_access_key(secret);
        keys.get("aws_session_token").into_iter().fold(builder, AmazonS3Builder::with_token)
    } else if let Some(command) = keys.get("credential_process") {
        builder.with_credentials(run(&["sh", "-c", command]))
    } else if chosen.is_some() && keys.is_empty() {
        fail!(Request, "AWS_PROFILE names '{name}', which is in neither the AWS config file nor the credentials file");
    } else {
        builder
    })
}

/// Credentials that a command prints, in the format of AWS's `credential_process`.
struct Process {
    command: Vec<String>,
    cached: tokio::sync::Mutex<Option<(Arc<AwsCredential>, DateTime<Utc>)>>,
}

impl std::fmt::Debug for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("credential process")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Printed {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

#[async_trait::async_trait]
impl CredentialProvider for Process {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut cached = self.cached.lock().await;
        if let Some((credential, _)) = cached.as_ref().filter(|(_, ends)| *ends - Utc::now() > TimeDelta::minutes(5)) {
            return Ok(credential.clone());
        }
        let mut command = tokio::process::Command::new(&self.command[0]);
        let output = command.args(&self.command[1..]).output().await.ok().filter(|output| output.status.success());
        // The output stays out of the error, since it may hold keys.
        let Some(printed) = output.and_then(|output| serde_json::from_slice::<Printed>(&output.stdout).ok()) else {
            let cause = "the AWS profile gave no credentials; `aws configure export-credentials` shows why. \
                         Profiles that use SSO or a role need the AWS CLI";
            return Err(object_store::Error::Generic { store: "S3", source: cause.into() });
        };
        let ends = printed.expiration.and_then(|time| time.parse().ok()).unwrap_or(DateTime::<Utc>::MAX_UTC);
        let credential = AwsCredential {
            key_id: printed.access_key_id,
            secret_key: printed.secret_access_key,
            token: printed.session_token,
        };
        Ok(cached.insert((Arc::new(credential), ends)).0.clone())
    }
}
