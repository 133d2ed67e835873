<?php

// APP_SECRET=whsec_… DATABASE=shop.db php -S 127.0.0.1:3000 receiver.php

declare(strict_types=1);

$body = (string) file_get_contents('php://input');
$id = $_SERVER['HTTP_WEBHOOK_ID'] ?? '';
$time = (int) ($_SERVER['HTTP_WEBHOOK_TIMESTAMP'] ?? 0);
$key = base64_decode(substr((string) getenv('APP_SECRET'), strlen('whsec_')));
$expected = 'v1,' . base64_encode(hash_hmac('sha256', "$id.$time.$body", $key, true));
$given = explode(' ', $_SERVER['HTTP_WEBHOOK_SIGNATURE'] ?? '');
$matches = array_filter($given, fn (string $signature): bool => hash_equals($expected, $signature));
if ($key === '' || $matches === [] || abs(time() - $time) > 300) {
    http_response_code(401);
    exit;
}

// Until the commit, any way out is a failure that Hookonce retries.
http_response_code(500);
$db = new PDO('sqlite:' . (getenv('DATABASE') ?: throw new RuntimeException('set DATABASE')));
$db->exec('CREATE TABLE IF NOT EXISTS seen (id varchar(255) PRIMARY KEY)');
$db->exec('CREATE TABLE IF NOT EXISTS effects (body text NOT NULL)');
$prepare = fn (string $sql): PDOStatement => $db->prepare($sql) ?: throw new PDOException($sql);
$db->beginTransaction();
// In MySQL: INSERT IGNORE INTO seen VALUES (?)
$claim = $prepare('INSERT INTO seen VALUES (?) ON CONFLICT DO NOTHING');
$claim->execute([$id]);
if ($claim->rowCount() === 1) {
    // Your effect goes here, in this transaction.
    $prepare('INSERT INTO effects VALUES (?)')->execute([$body]);
}
$db->commit();
http_response_code(204);
