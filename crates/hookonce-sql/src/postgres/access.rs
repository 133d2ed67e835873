//! Which roles may read and change the receipts table: its grants and its row-level security.

use tokio_postgres::Client;

use crate::session::SqlSessionError;

/// Holds for a role that logged in itself, as a gateway does. It fails for a role that an API server
/// switches to, such as Supabase's `anon`, even if that role is granted access later.
const LOGIN_CONDITION: &str = "(CURRENT_USER = SESSION_USER)";

/// TRUNCATE ignores row-level security, so the grants that a new table inherits must go too.
const REVOKE_GRANTS: &str = "\
REVOKE ALL ON hookonce_receipts FROM PUBLIC;
DO $$
DECLARE
  holder record;
BEGIN
  FOR holder IN
    SELECT DISTINCT rolname, rolname IN ('anon', 'authenticated') OR grantee IN (
        SELECT (aclexplode(defaclacl)).grantee FROM pg_default_acl
        WHERE defaclobjtype = 'r' AND defaclrole = relowner AND defaclnamespace IN (0, relnamespace)
      ) AS has_default_grants
    FROM pg_class, aclexplode(relacl) JOIN pg_roles ON pg_roles.oid = grantee
    WHERE pg_class.oid = 'hookonce_receipts'::regclass AND grantee <> relowner
  LOOP
    EXECUTE format('REVOKE %s ON hookonce_receipts FROM %I CASCADE',
      CASE WHEN holder.has_default_grants THEN 'ALL' ELSE 'DELETE, TRUNCATE' END, holder.rolname);
  END LOOP;
END $$;";

/// Returns no row unless row-level security applies to this role, and then at least one.
/// A condition that reads a column has a `VAR` node, and may hide some receipts.
const SELECT_READ_POLICIES: &str = "
    SELECT current_user::text, polpermissive,
           CASE WHEN polqual::text NOT LIKE '%{VAR %' THEN pg_get_expr(polqual, polrelid) ELSE 'false' END
    FROM (SELECT 'hookonce_receipts'::regclass AS receipts) AS target
    LEFT JOIN pg_policy ON polrelid = receipts AND polcmd IN ('r', '*') AND polqual IS NOT NULL
      AND EXISTS (SELECT FROM unnest(polroles) AS member
                  WHERE CASE WHEN member = 0 THEN true ELSE pg_has_role(member, 'USAGE') END)
    WHERE row_security_active(receipts)";

/// A public role must not write at all. Any other role may be a gateway, which never deletes.
const SELECT_EXPOSED_ROLES: &str = "
    SELECT DISTINCT coalesce(rolname, 'PUBLIC')::text, current_user::text
    FROM pg_class, aclexplode(relacl) LEFT JOIN pg_roles ON pg_roles.oid = grantee
    WHERE pg_class.oid = to_regclass('hookonce_receipts') AND grantee <> relowner
      AND CASE WHEN grantee = 0 OR rolname IN ('anon', 'authenticated')
               THEN privilege_type IN ('INSERT', 'UPDATE', 'DELETE', 'TRUNCATE')
               ELSE privilege_type IN ('DELETE', 'TRUNCATE') AND rolname <> current_user AND NOT rolsuper END
      AND (privilege_type = 'TRUNCATE' OR NOT relrowsecurity OR rolbypassrls OR EXISTS (
        SELECT FROM pg_policy, unnest(polroles) AS member
        WHERE polrelid = pg_class.oid AND polpermissive AND polcmd <> 'r'
          AND CASE WHEN member = 0 OR grantee = 0 THEN true ELSE pg_has_role(grantee, member, 'USAGE') END
          AND (rolcanlogin IS NOT FALSE OR pg_get_expr(polqual, polrelid) IS DISTINCT FROM $1)))
    ORDER BY 1";

/// The statements are idempotent, so they also protect a table that exists.
pub(crate) fn build_protection_statements(gateway_roles: &[String]) -> String {
    let quoted_roles: Vec<_> =
        gateway_roles.iter().map(|role| format!("\"{}\"", role.replace('"', "\"\""))).collect();
    let roles = quoted_roles.join(", ");
    let (policy, grant) = if gateway_roles.is_empty() {
        (format!("USING {LOGIN_CONDITION}"), String::new())
    } else {
        (
            format!("TO {roles} USING (true)"),
            format!("\nGRANT SELECT, INSERT, UPDATE ON hookonce_receipts TO {roles};"),
        )
    };
    format!(
        "{REVOKE_GRANTS}\n\
         ALTER TABLE hookonce_receipts ENABLE ROW LEVEL SECURITY;\n\
         DROP POLICY IF EXISTS hookonce_gateway ON hookonce_receipts;\n\
         CREATE POLICY hookonce_gateway ON hookonce_receipts {policy};{grant}"
    )
}

/// Fails if row-level security can hide a receipt from this role. A SELECT would omit it without an error,
/// and its effect would be treated as not applied.
pub(super) async fn require_visible_receipts(client: &Client) -> Result<(), SqlSessionError> {
    let policies = client.query_typed(SELECT_READ_POLICIES, &[]).await?;
    let Some(first_policy) = policies.first() else { return Ok(()) };
    let mut permissive_conditions = vec!["false"];
    let mut restrictive_conditions = vec!["true"];
    for policy in &policies {
        match policy.try_get(1)? {
            Some(true) => permissive_conditions.push(policy.try_get(2)?),
            Some(false) => restrictive_conditions.push(policy.try_get(2)?),
            None => {}
        }
    }
    let select = format!(
        "SELECT WHERE (({})) AND ({})",
        permissive_conditions.join(") OR ("),
        restrictive_conditions.join(") AND (")
    );
    if !client.query_typed(&select, &[]).await?.is_empty() {
        return Ok(());
    }
    let role: &str = first_policy.try_get(0)?;
    Err(SqlSessionError::Rejected(format!(
        "row-level security can hide receipts from role {role}; {}, and drop any restrictive policy",
        describe_remedy(role)
    )))
}

pub(super) async fn describe_exposure(client: &Client) -> Result<Option<String>, SqlSessionError> {
    let parameters = [(&LOGIN_CONDITION as _, tokio_postgres::types::Type::TEXT)];
    let rows = client.query_typed(SELECT_EXPOSED_ROLES, &parameters).await?;
    let Some(first_row) = rows.first() else { return Ok(None) };
    let roles = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
    Ok(Some(format!(
        "hookonce_receipts is exposed: {} can change or delete receipts, after which an effect could \
         happen twice; to revoke that and enable row-level security, {}",
        roles.join(", "),
        describe_remedy(first_row.try_get(1)?)
    )))
}

pub(super) async fn check_create_privilege(client: &Client) -> Result<(), SqlSessionError> {
    let select = "SELECT WHERE has_schema_privilege(current_schema(), 'CREATE')";
    require_row(client, select, "the role lacks CREATE on the first schema of its search_path")
        .await
}

pub(super) async fn check_write_privileges(client: &Client) -> Result<(), SqlSessionError> {
    let select = "SELECT WHERE has_any_column_privilege('hookonce_receipts', 'INSERT')
                           AND has_column_privilege('hookonce_receipts', 'repeats', 'UPDATE')
                           AND has_column_privilege('hookonce_receipts', 'version', 'UPDATE')";
    require_row(client, select, "the role lacks INSERT or UPDATE").await
}

async fn require_row(client: &Client, select: &str, cause: &str) -> Result<(), SqlSessionError> {
    let rows = client.query_typed(select, &[]).await?;
    if rows.is_empty() { Err(SqlSessionError::Rejected(cause.to_owned())) } else { Ok(()) }
}

fn describe_remedy(role: &str) -> String {
    format!("run the output of `hookonce receipts postgres --role {role}` as the table's owner")
}
