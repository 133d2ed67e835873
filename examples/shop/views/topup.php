<?php

/**
 * @var !Shape::Topup $row
 * @var !Shape::Deposit|null $deposit
 */

$status = $deposit['status'] ?? $row['status'];
$legs = $deposit['legs'] ?? [];
$lateUntil = $deposit['late_slip_accepted_until'] ?? null;
$hasSlip = in_array($status, ['slip_received', 'slip_rejected', 'under_review'], true);
$isOpen = !($deposit['is_terminal'] ?? true);
$isPayable = $isOpen && $legs !== [] && !in_array($status, ['expired', 'canceled', 'settled'], true)
    && secondsUntil($deposit['expires_at'] ?? '') > 0 && !($hasSlip && $lateUntil);
// With several legs, the others are still to be paid, whatever becomes of the first slip.
$showsLegs = $isPayable && (!$hasSlip || count($legs) > 1);
$takesSlip = $isOpen && ($lateUntil ? secondsUntil($lateUntil) > 0 : $legs !== []);
// The gateway's guide does not name the status in which a deposit waits to be paid.
$status = $isPayable && !$hasSlip ? 'matched' : $status;
$suggested = $deposit['liquidity']['suggested_amounts_minor'] ?? [];
$here = '/topups/' . h($row['reference']);
?>
<section class="card" data-stamp="<?= stamp($row, $deposit['version'] ?? 0) ?>">
  <h1><?= t("status_$status") ?></h1>
  <p class="amount"><?= baht($row['ordered_minor']) ?></p>

  <?php if ($status === 'new' || $status === 'awaiting_liquidity') : ?>
    <progress></progress>
    <p class="hint"><?= t('please_wait') ?></p>
  <?php elseif ($hasSlip) : ?>
    <p class="notice"><?= t($showsLegs ? 'pay_the_rest' : 'do_not_pay_again') ?></p>
  <?php elseif ($status === 'settled') : ?>
    <p class="good"><?= isset($row['credited_user_at'], $deposit['amount_received_minor']) ? t('credited', baht($deposit['amount_received_minor'])) : t('crediting') ?></p>
  <?php elseif (($deposit['cancel_reason_code'] ?? '') === 'no_liquidity_available') : ?>
    <p class="notice"><?= t('no_liquidity') ?></p>
  <?php endif ?>

  <?php if ($status === 'awaiting_liquidity' && $suggested !== []) : ?>
    <h2><?= t('suggested') ?></h2>
    <form class="row" method="post" action="<?= $here ?>/cancel">
      <?php foreach ($suggested as $minor) : ?>
        <button class="quiet" name="amount" value="<?= intdiv($minor, 100) ?>"><?= baht($minor) ?></button>
      <?php endforeach ?>
    </form>
  <?php endif ?>

  <?php if ($showsLegs && isset($deposit['expires_at'])) : ?>
    <div data-seconds="<?= secondsUntil($deposit['expires_at']) ?>">
      <p class="line"><span><?= t('time_left') ?></span><strong role="timer"></strong></p>
      <?php foreach ($legs as $index => $leg) : ?>
        <figure>
          <figcaption><?= t('leg', h($index + 1), h(count($legs))) ?><?= isset($leg['amount_minor']) ? ': <strong>' . baht($leg['amount_minor']) . '</strong>' : '' ?></figcaption>
          <img src="<?= qrImage($leg['qr_payload']) ?>" alt="QR" width="240" height="240">
        </figure>
      <?php endforeach ?>
    </div>
  <?php endif ?>

  <?php if ($takesSlip) : ?>
    <form method="post" action="<?= $here ?>/slip" enctype="multipart/form-data" <?= $lateUntil ? 'data-seconds="' . secondsUntil($lateUntil) . '"' : '' ?>>
      <?php if ($lateUntil) :
?><p class="notice"><?= t('late_slip', bangkokTime($lateUntil)) ?></p><?php
      endif ?>
      <label><?= t('slip') ?><input type="file" name="slip" accept="image/*" required></label>
      <button id="upload"><?= t('upload') ?></button>
    </form>
  <?php endif ?>

  <?php if (isset($deposit['overpayment'])) : ?>
    <p class="notice"><?= t('overpaid', baht($deposit['overpayment']['amount_minor'])) ?></p>
    <?= copyable('claim_id', $deposit['overpayment']['claim_id']) ?>
  <?php endif ?>
  <?= isset($row['deposit_id']) ? copyable('deposit_id', $row['deposit_id']) : '' ?>

  <?php if ($status === 'matched' || $status === 'awaiting_liquidity') : ?>
    <form method="post" action="<?= $here ?>/cancel"><button class="quiet" id="cancel"><?= t('cancel') ?></button></form>
  <?php endif ?>
</section>
<a class="button quiet" href="/"><?= t('home') ?></a>
